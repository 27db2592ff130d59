const js = require("@eslint/js");
const globals = require("globals");

module.exports = [
  { ignores: ["**/generated/", "**/.venv/"] },
  js.configs.recommended,
  { languageOptions: { sourceType: "commonjs", globals: globals.node } },
  { files: ["src/server/**"], languageOptions: { sourceType: "module", globals: globals.browser } },
];

// Shows the API description, as soon as there is one.

import { find } from "./dom.js";

/** @param {{ servers: { url: string }[] }} spec */
function show(spec) {
  find("#message").remove();
  /** @type {any} */ (window).SwaggerUIBundle({
    spec,
    dom_id: "#api",
    validatorUrl: null,
    tryItOutEnabled: true,
    // The page shows the API's real address, and sends to its own origin, so that it works with CORS off.
    showMutatedRequest: false,
    requestInterceptor: (/** @type {{ url: string }} */ request) => ({
      ...request,
      url: request.url.replace(spec.servers[0].url, new URL("try", location.href).href),
    }),
  });
}

async function load() {
  try {
    const response = await fetch("openapi.json", { signal: AbortSignal.timeout(5000) });
    if (response.ok) return show(await response.json());
    find("#message").textContent = `The API cannot be described yet: ${(await response.text()).trim()}. This page keeps trying.`;
  } catch {
    find("#message").textContent = "This instance does not answer. This page keeps trying.";
  }
  setTimeout(load, 1000);
}

load();

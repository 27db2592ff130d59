//! Tokens from a JWKS URL. The provider is nginx, serving a file over TLS.

use std::fs;
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::{URL_SAFE, URL_SAFE_NO_PAD};
use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{Algorithm, EncodingKey, Header};

use crate::support::*;

const WHO: &str = "-- GET /who\n-- @cache on\n-- @one\nselect :auth.sub::text as sub";

struct Key {
    header: Header,
    private: EncodingKey,
}

impl Key {
    fn new(id: &str, algorithm: Algorithm) -> Self {
        let generate = |kind: &str| openssl(Path::new("/"), &format!("genpkey -algorithm {kind}"));
        let private = match algorithm {
            Algorithm::RS256 => EncodingKey::from_rsa_pem(generate("RSA").as_bytes()),
            Algorithm::ES256 => {
                EncodingKey::from_ec_pem(generate("EC -pkeyopt ec_paramgen_curve:P-256").as_bytes())
            }
            Algorithm::EdDSA => EncodingKey::from_ed_pem(generate("ED25519").as_bytes()),
            _ => EncodingKey::from_secret(SECRET.as_bytes()),
        };
        let mut header = Header::new(algorithm);
        header.kid = Some(id.into());
        Self { header, private: private.unwrap() }
    }

    fn public(&self) -> Jwk {
        let mut jwk = Jwk::from_encoding_key(&self.private, self.header.alg).unwrap();
        jwk.common.key_id = self.header.kid.clone();
        jwk
    }

    /// A valid token, but for `changes`, in which null removes a claim.
    fn sign(&self, changes: Value) -> String {
        let mut claims = json!({"sub": "1", "iss": "https://id.example", "aud": ["shop", "other"], "exp": unix_time() + 600, "jti": fastrand::u32(..).to_string()});
        claims.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        claims.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        format!("Bearer {}", jsonwebtoken::encode(&self.header, &claims, &self.private).unwrap())
    }
}

struct Provider {
    proxy: Proxy,
    _nginx: Tool,
    certificates: Certificates,
}

impl Provider {
    fn new(keys: &[&Key]) -> Self {
        let certificates = Certificates::new();
        let [folder, certificate, key] = ["", "server.crt", "server.key"].map(|name| certificates.path(name));
        let nginx = Tool::nginx(&format!(
            "server {{ listen 127.0.0.1:{{port}} ssl; ssl_certificate {certificate}; ssl_certificate_key {key}; root {folder}; access_log {folder}/fetches; }}"
        ));
        let provider = Self { proxy: Proxy::to(nginx.port), _nginx: nginx, certificates };
        provider.publish(keys);
        provider
    }

    fn publish(&self, keys: &[&Key]) {
        let mut keys: Vec<Value> = keys.iter().map(|key| json!(key.public())).collect();
        keys.push(json!({"kty": "something-new", "kid": "x"}));
        fs::write(self.certificates.path("keys.json"), json!({"keys": keys}).to_string()).unwrap();
    }

    fn fetches(&self, file: &str) -> usize {
        fs::read_to_string(self.certificates.path("fetches")).unwrap().matches(file).count()
    }

    fn url(&self, file: &str) -> String {
        format!("https://localhost:{}/{file}", self.proxy.port)
    }

    fn serve(&self, world: &World) -> App {
        self.serve_with(world, "shop", "")
    }

    fn serve_with(&self, world: &World, audiences: &str, claim: &str) -> App {
        world.serve(&[
            ("LARDER_JWT_AUDIENCE_CLAIM", claim),
            ("LARDER_JWT_SECRET", ""),
            ("LARDER_JWKS_URL", &self.url("keys.json")),
            ("LARDER_JWT_ISSUER", "https://id.example"),
            ("LARDER_JWT_AUDIENCE", audiences),
            ("SSL_CERT_FILE", &self.certificates.path("ca.crt")),
        ])
    }
}

fn status(app: &App, token: &str) -> u16 {
    app.get_with("/who", &[("authorization", token)]).status
}

#[test]
fn issuer_and_audience_are_required_and_a_request_chooses_neither_algorithm_nor_key() {
    let [rsa, curve, shared] = [("r", Algorithm::RS256), ("e", Algorithm::ES256), ("h", Algorithm::HS256)]
        .map(|(id, algorithm)| Key::new(id, algorithm));
    let (world, provider) = (World::new("", &[WHO]), Provider::new(&[&rsa, &curve, &shared]));
    let app = provider.serve(&world);
    for key in [&rsa, &curve] {
        assert_eq!(status(&app, &key.sign(json!({}))), 200);
        for changes in [
            json!({"iss": null}),
            json!({"aud": null}),
            json!({"iss": "x"}),
            json!({"aud": "x"}),
            json!({"exp": 1}),
        ] {
            assert_eq!(status(&app, &key.sign(changes.clone())), 401, "{changes}");
        }
    }
    assert_eq!(status(&app, &shared.sign(json!({}))), 401);

    let mut own = Key::new("r", Algorithm::ES256);
    fs::write(provider.certificates.path("own.json"), json!({"keys": [own.public()]}).to_string()).unwrap();
    (own.header.jwk, own.header.jku) = (Some(own.public()), Some(provider.url("own.json")));
    assert_eq!((status(&app, &own.sign(json!({}))), provider.fetches("own.json")), (401, 0));
}

#[test]
fn keys_rotate_with_few_fetches_and_outlast_the_provider() {
    let [old, new, unknown] = ["old", "new", "unknown"].map(|id| Key::new(id, Algorithm::ES256));
    let (world, provider) = (World::new("", &[WHO]), Provider::new(&[&old]));
    provider.proxy.set(Fault::Refuse);
    let app = provider.serve(&world);
    let old_token = old.sign(json!({}));
    app.get_with("/who", &[("authorization", &old_token)]).problem(503, "keys_unavailable");
    provider.proxy.set(Fault::None);
    eventually("the keys are fetched", || status(&app, &old_token) == 200);

    provider.publish(&[&new]);
    eventually("the new key works", || status(&app, &new.sign(json!({}))) == 200);
    assert_eq!(status(&app, &old_token), 401);
    (0..100).for_each(|_| assert_eq!(status(&app, &unknown.sign(json!({}))), 401));
    assert!(provider.fetches("keys.json") <= 4, "{}", provider.fetches("keys.json"));

    provider.proxy.set(Fault::Stall);
    let failures = || app.process.log().matches("cannot fetch").count();
    let before = failures();
    eventually("a fetch fails", || status(&app, &unknown.sign(json!({}))) == 401 && failures() > before);
    assert_eq!(status(&app, &new.sign(json!({"sub": "2"}))), 200);
}

#[test]
fn the_tokens_and_key_sets_of_real_providers_are_accepted() {
    let [edwards, java, sparse] =
        [("ed", Algorithm::EdDSA), ("java", Algorithm::RS256), ("null", Algorithm::ES256)]
            .map(|(id, algorithm)| Key::new(id, algorithm));
    let (world, provider) = (World::new("", &[WHO]), Provider::new(&[]));
    let mut keys = [&edwards, &java, &sparse].map(|key| json!(key.public()));
    let modulus = URL_SAFE_NO_PAD.decode(keys[1]["n"].as_str().unwrap()).unwrap();
    keys[1]["n"] = URL_SAFE.encode([&[0][..], &modulus].concat()).into();
    ["n", "e", "use", "alg"].into_iter().for_each(|member| keys[2][member] = Value::Null);
    let broken = [json!(7), json!({"kty": "RSA", "kid": "java", "n": "!", "e": 3}), json!({"kty": null})];
    fs::write(
        provider.certificates.path("keys.json"),
        json!({"keys": ([broken, keys].concat())}).to_string(),
    )
    .unwrap();

    let app = provider.serve_with(&world, "web, mobile", "");
    for key in [&edwards, &java, &sparse] {
        let statuses = ["web", "mobile", "web, mobile"]
            .map(|audience| status(&app, &key.sign(json!({"aud": audience}))));
        assert_eq!(statuses, [200, 200, 401], "{:?}", key.header.kid);
    }
    assert_eq!(status(&app, &java.sign(json!({"aud": "web"})).replace("Bearer", "Token")), 200);
    for claim in ["client_id", "azp"] {
        let app = provider.serve_with(&world, "shop", claim);
        let tokens = [
            json!({"aud": null, claim: "shop"}),
            json!({"aud": "x", claim: "shop"}),
            json!({claim: "x"}),
            json!({}),
        ];
        assert_eq!(tokens.map(|claims| status(&app, &java.sign(claims))), [200, 200, 401, 401]);
    }
}

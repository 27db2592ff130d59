//! Hand-written actix-web servers. The benchmark starts itself again to run each one.

use std::collections::HashMap;
use std::env;

use actix_web::web::{self, Bytes, Data, Path};
use actix_web::{App, HttpRequest, HttpResponse, HttpServer};
use larder::{Endpoint, Key, Larder, Settings};
use serde_json::value::RawValue;
use tokio_postgres::NoTls;

use crate::shop::ROUTES;
use crate::stage::{FIRST_KITCHEN, ITEM_SQL, MENUS, SIZED_SQL, WRITE_SQL, menu_sql};

struct State {
    postgres: deadpool_postgres::Pool,
    redis: deadpool_redis::Pool,
    /// For the menu, a write, a text and an item.
    statements: [String; 4],
    fixed: HashMap<i64, Bytes>,
    endpoint: Option<Endpoint>,
}

impl State {
    fn connect() -> Self {
        let as_json = |sql: &str| format!("with r as ({sql}) select (select row_to_json(r.*)::text from r)");
        let manager =
            deadpool_postgres::Manager::new(env::var("DATABASE_URL").unwrap().parse().unwrap(), NoTls);
        let redis = deadpool_redis::Manager::new(env::var("REDIS_URL").unwrap()).unwrap();
        Self {
            postgres: deadpool_postgres::Pool::builder(manager).max_size(16).build().unwrap(),
            redis: deadpool_redis::Pool::builder(redis).max_size(64).build().unwrap(),
            statements: [
                menu_sql("$1"),
                WRITE_SQL.replace(":id", "$1"),
                SIZED_SQL.replace(":bytes", "$1::bigint"),
                ITEM_SQL.replace(":id", "$1"),
            ]
            .map(|sql| as_json(&sql)),
            fixed: HashMap::new(),
            endpoint: None,
        }
    }

    async fn query(&self, statement: usize, id: i64) -> Bytes {
        let client = self.postgres.get().await.unwrap();
        let statement = client.prepare_cached(&self.statements[statement]).await.unwrap();
        client.query_one(&statement, &[&id]).await.unwrap().get::<_, String>(0).into()
    }
}

fn json(body: Bytes) -> HttpResponse {
    HttpResponse::Ok().content_type(actix_web::http::header::ContentType::json()).body(body)
}

async fn fixed(state: Data<State>, id: Path<i64>) -> HttpResponse {
    json(state.fixed[&id].clone())
}

async fn direct<const STATEMENT: usize>(state: Data<State>, id: Path<i64>) -> HttpResponse {
    json(state.query(STATEMENT, *id).await)
}

async fn pooled(state: Data<State>, id: Path<i64>) -> HttpResponse {
    let (mut redis, key) = (state.redis.get().await.unwrap(), format!("pooled:{id}"));
    if let Some(body) = redis::cmd("GET").arg(&key).query_async::<Option<Vec<u8>>>(&mut redis).await.unwrap()
    {
        return json(body.into());
    }
    let body = state.query(0, *id).await;
    redis::cmd("SET").arg(&key).arg(&body[..]).exec_async(&mut redis).await.unwrap();
    json(body)
}

async fn library(request: HttpRequest, state: Data<State>, id: Path<i64>) -> HttpResponse {
    let (id, shared) = (*id, state.clone());
    let load = async move |db: &tokio_postgres::Client| {
        let row = db.query_one(&shared.statements[0], &[&id]).await?;
        Ok(Some(RawValue::from_string(row.get(0))?))
    };
    state.endpoint.as_ref().unwrap().respond(&request, Key::new().with("id", id), load).await
}

/// The shop's routes. `with_keys`, each answer says what purges it.
fn shop(config: &mut web::ServiceConfig, with_keys: bool) {
    for route in &ROUTES {
        let keys = if with_keys {
            format!("array_to_string(array({}), ' ')", route.keys)
        } else {
            "null::text".into()
        };
        let sql = format!("select coalesce(json_agg(r.*), '[]')::text, {keys} from ({}) r", route.sql);
        let sql: &str = sql.replace(":id", "$1").leak();
        let answer = move |state: Data<State>, id: Path<i32>| async move {
            let client = state.postgres.get().await.unwrap();
            let row = client.query_one(&client.prepare_cached(sql).await.unwrap(), &[&*id]).await.unwrap();
            let mut response = json(row.get::<_, String>(0).into());
            if let Some(keys) = row.get::<_, Option<&str>>(1) {
                response.headers_mut().insert("xkey".try_into().unwrap(), keys.try_into().unwrap());
            }
            response
        };
        config.route(&format!("/{}/{{id}}", route.name), web::get().to(answer));
    }
}

pub fn serve(kind: &str, port: u16) {
    actix_web::rt::System::new().block_on(async {
        let mut state = State::connect();
        if kind == "fixed" {
            for id in (FIRST_KITCHEN as i64..).take(1000) {
                state.fixed.insert(id, state.query(0, id).await);
            }
        } else if kind == "library" {
            let larder = Larder::start(Settings::from_env().unwrap()).await.unwrap();
            let menus = larder
                .endpoint(MENUS)
                .public()
                .max_age(30)
                .watch("kitchens.id", "id")
                .watch("menu_items.kitchen_id", "id");
            state.endpoint = Some(menus.build().await.unwrap());
        }
        let (state, kind) = (Data::new(state), kind.to_owned());
        let app = move || {
            let menu = match kind.as_str() {
                "fixed" => web::get().to(fixed),
                "pooled" => web::get().to(pooled),
                "library" => web::get().to(library),
                _ => web::get().to(direct::<0>),
            };
            let app = App::new().app_data(state.clone());
            if kind.starts_with("shop") {
                return app.configure(|config| shop(config, kind == "shop-with-keys"));
            }
            app.route(MENUS, menu)
                .route("/item/{id}", web::get().to(direct::<3>))
                .route("/write/{id}", web::post().to(direct::<1>))
                .route("/sized/{bytes}", web::get().to(direct::<2>))
        };
        HttpServer::new(app)
            .workers(1)
            .backlog(4096)
            .tcp_nodelay(true)
            .bind(("127.0.0.1", port))
            .unwrap()
            .run()
            .await
            .unwrap();
    });
}

//! A hand-written menu handler with Larder's cache, over the kitchens schema.
//!
//!     DATABASE_URL=... REDIS_URL=... cargo run --example menu 127.0.0.1:8080

use actix_web::{App, HttpRequest, HttpResponse, HttpServer, web};
use larder::{Endpoint, Key, Larder, Settings};
use serde::Serialize;

#[derive(Serialize)]
struct Item {
    name: String,
    price_cents: i32,
}

async fn menu(request: HttpRequest, id: web::Path<i64>, menus: web::Data<Endpoint>) -> HttpResponse {
    const ITEMS: &str = "select name, price_cents from menu_items where kitchen_id = $1 order by id";
    let id = id.into_inner();
    menus
        .respond(&request, Key::new().with("id", id), async move |db| {
            let rows = db.query(ITEMS, &[&id]).await?;
            let items: Vec<Item> =
                rows.iter().map(|row| Item { name: row.get(0), price_cents: row.get(1) }).collect();
            Ok((!items.is_empty()).then_some(items))
        })
        .await
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    actix_web::rt::System::new().block_on(async {
        let larder = Larder::start(Settings::from_env()?).await?;
        let menus = larder.endpoint("/menus/{id}").public().max_age(30).watch("menu_items.kitchen_id", "id");
        let menus = web::Data::new(menus.build().await?);
        larder.install().await?;

        let app = move || {
            App::new()
                .app_data(menus.clone())
                .app_data(web::Data::new(larder.clone()))
                .route("/menus/{id}", web::get().to(menu))
                .route("/metrics", web::get().to(async |larder: web::Data<Larder>| larder.metrics()))
        };
        let address = std::env::args().nth(1).unwrap_or("127.0.0.1:8080".into());
        Ok(HttpServer::new(app).bind(address)?.run().await?)
    })
}

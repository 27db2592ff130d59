use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use super::*;

pub const SECRET: &str = "a-secret-for-tests-of-32-bytes-or-more";
pub const MENU: &str = "/v1/kitchens/7/menu";

/// Two groups of rows, and routes over them.
pub const ITEMS: &str = "create table items (id int primary key, grp int not null, v int not null default 0);
    insert into items values (1, 1), (2, 1), (3, 2);";
pub const BY_GROUP: &str = "-- GET /groups/{grp}\n-- @public
    select id, v from items where grp = :grp order by id";

pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// A Postgres with a schema, a Redis, and a folder of routes.
pub struct World {
    pub db: Db,
    pub postgres: Postgres,
    pub redis: Redis,
    pub folder: TempDir,
}

impl World {
    /// With the triggers installed.
    pub fn new(schema: &str, routes: &[&str]) -> Self {
        let world = Self::uninstalled(schema, routes);
        world.install();
        world
    }

    pub fn uninstalled(schema: &str, routes: &[&str]) -> Self {
        let settings =
            ["fsync=off", "shared_buffers=32MB", "max_prepared_transactions=8", "wal_level=logical"];
        let world = Self::with_settings(schema, &settings);
        for (index, route) in routes.iter().enumerate() {
            world.write_route(&format!("{index:02}.sql"), route);
        }
        world
    }

    /// With no routes, and these settings for Postgres.
    pub fn with_settings(schema: &str, settings: &[&str]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let postgres = Postgres::start(&folder.path().join("postgres"), settings).unwrap();
        let redis = Redis::start(&folder.path().join("redis"), &[]).unwrap();
        let world = Self { db: Db::connect(&postgres.url()), postgres, redis, folder };
        world.db.run(schema);
        fs::create_dir(world.routes()).unwrap();
        world
    }

    pub fn items() -> Self {
        Self::new(ITEMS, &[BY_GROUP])
    }

    pub fn kitchens() -> Self {
        Self::project("sql/kitchens")
    }

    /// A copy of a project in the repository, installed.
    pub fn project(folder: &str) -> Self {
        let read = |path: PathBuf| fs::read_to_string(path).unwrap();
        let files = walkdir::WalkDir::new(repository(folder).join("routes")).into_iter().map(Result::unwrap);
        let routes: Vec<String> =
            files.filter(|it| it.file_type().is_file()).map(|it| read(it.into_path())).collect();
        Self::new(
            &read(repository(folder).join("schema.sql")),
            &routes.iter().map(String::as_str).collect::<Vec<_>>(),
        )
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn routes(&self) -> PathBuf {
        self.path("routes")
    }

    pub fn write_route(&self, name: &str, text: &str) {
        fs::write(self.routes().join(name), text).unwrap();
    }

    pub fn connect(&self) -> Db {
        Db::connect(&self.postgres.url())
    }

    /// The Postgres URL through another port, such as a proxy's.
    pub fn url_at(&self, port: u16) -> String {
        self.postgres.url().replace(&format!(":{}/", self.postgres.port()), &format!(":{port}/"))
    }

    /// The Postgres URL for a role whose password is `secret`.
    pub fn url_as(&self, role: &str) -> String {
        format!("postgres://{role}:secret@127.0.0.1:{}/postgres", self.postgres.port())
    }

    /// The binary with this world's settings, and then `settings`.
    pub fn command(&self, arguments: &[&str], settings: &[(&str, &str)]) -> Command {
        let mut command = larder(arguments);
        command.env("DATABASE_URL", self.postgres.url()).env("REDIS_URL", self.redis.url());
        command.env("LARDER_ROUTES", self.routes()).envs(settings.iter().copied());
        command
    }

    #[track_caller]
    pub fn install(&self) -> String {
        succeeds(&mut self.command(&["install"], &[]))
    }

    #[track_caller]
    pub fn check(&self) -> String {
        succeeds(&mut self.command(&["check"], &[]))
    }

    /// Starts `serve`, and waits until it is ready.
    #[track_caller]
    pub fn serve(&self, settings: &[(&str, &str)]) -> App {
        App::start(self.command(&["serve"], settings)).ready()
    }

    /// Runs a script with psql, which can COPY.
    #[track_caller]
    pub fn psql(&self, script: &str) {
        fs::write(self.path("script.sql"), script).unwrap();
        let mut psql = Command::new(Postgres::program("psql").unwrap());
        succeeds(
            psql.args(["-X", "-v", "ON_ERROR_STOP=1", "-d", &self.postgres.url(), "-f"])
                .arg(self.path("script.sql")),
        );
    }

    /// Warms `path`, makes `change`, and expects what `query` gives: at once after the bound, and
    /// as a hit later. The change must make a difference.
    #[track_caller]
    pub fn assert_follows(&self, app: &App, path: &str, query: &str, change: &str) {
        let before = app.warm(path).ok();
        self.psql(change);
        pass_the_bound();
        let (served, expected) = (app.get(path).ok(), self.db.rows(query));
        assert_ne!(before, expected, "no effect: {change}");
        assert_eq!(served, expected, "after: {change}");
        assert_eq!(app.warm(path).ok(), expected, "cached after: {change}");
    }
}

/// The binary, with none of the settings of whoever runs the tests.
pub fn larder(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_larder"));
    command.args(arguments).env_clear().env("PATH", std::env::var_os("PATH").unwrap());
    command.env("LARDER_JWT_SECRET", SECRET).env("LARDER_WORKERS", "2").env("LARDER_DRAIN_MS", "0");
    command.env("LARDER_LISTEN", "127.0.0.1:0").env("LARDER_ADMIN_LISTEN", "127.0.0.1:0");
    command
}

/// What it printed.
#[track_caller]
pub fn succeeds(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let [out, error] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes).into_owned());
    assert!(output.status.success(), "{:?} failed:\n{out}{error}", command.get_program());
    out
}

/// Its error output. It must end by itself.
#[track_caller]
pub fn fails(command: &mut Command) -> String {
    let log = tempfile::NamedTempFile::new().unwrap();
    let mut process = Process::spawn(command, log.path(), Signal::SIGTERM).unwrap();
    eventually("the command ends", || process.exit_status().is_some());
    assert!(
        process.exit_status().unwrap().code().is_some_and(|code| code == 1 || code == 2),
        "{}",
        process.log()
    );
    process.log()
}

#[track_caller]
pub fn redis_command(port: u16, command: &str) -> String {
    succeeds(
        Command::new(find_program("redis-cli").unwrap())
            .args(["-p", &port.to_string()])
            .args(command.split(' ')),
    )
    .trim()
    .to_owned()
}

/// The keys of entries.
pub fn redis_entries(port: u16) -> Vec<String> {
    redis_command(port, "keys larder:2:*").lines().map(str::to_owned).collect()
}

pub fn token(sub: &str) -> String {
    sign(json!({"sub": sub, "exp": unix_time() + 3600}))
}

/// The value of an Authorization header.
pub fn sign(claims: Value) -> String {
    let key = jsonwebtoken::EncodingKey::from_secret(SECRET.as_bytes()).unwrap();
    format!("Bearer {}", jsonwebtoken::encode(&Default::default(), &claims, &key).unwrap())
}

pub fn unix_time() -> u64 {
    jsonwebtoken::get_current_timestamp()
}

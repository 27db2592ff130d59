//! The database roles that routes run as.

use clap::Args;

use crate::settings::given;

#[derive(Args, Clone, Default)]
pub struct Roles {
    /// The database role for requests with no caller [default: the connection's]
    #[arg(long, env = "LARDER_PUBLIC_ROLE", value_name = "LARDER_PUBLIC_ROLE")]
    public_role: Option<String>,

    /// The database role for requests with a token [default: the connection's]
    #[arg(long, env = "LARDER_TOKEN_ROLE", value_name = "LARDER_TOKEN_ROLE")]
    token_role: Option<String>,
}

impl Roles {
    /// A token with this `role` claim stands for nobody, as the key that a Supabase app ships with does.
    pub fn of_nobody(&self) -> Option<&str> {
        self.of(true).or(self.of(false).and(Some("anon"))).filter(|&role| Some(role) != self.of(false))
    }

    pub(super) fn of(&self, is_public: bool) -> Option<&str> {
        given(if is_public { &self.public_role } else { &self.token_role })
    }
}

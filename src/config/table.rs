//! The `table!` macro, which generates a config table's struct, defaults and list of keys from one declaration.

use serde::de::DeserializeOwned;
use toml::Value;

/// A table of the config, addressed by key.
pub trait Table {
    fn keys(&self) -> &'static [&'static str];
    /// Sets one of [`Table::keys`], or says why the value does not suit it.
    fn set(&mut self, key: &str, value: Value) -> Result<(), String>;
}

pub fn convert<T: DeserializeOwned>(value: Value) -> Result<T, String> {
    value.try_into().map_err(|error: toml::de::Error| match error.message().rsplit_once("expected ") {
        // serde's messages name Rust's types, which mean nothing to a user.
        Some((found, "usize" | "u64")) => format!("{found}expected a whole number, 0 or more"),
        Some((found, "u8")) => format!("{found}expected a small whole number"),
        Some((found, "f64")) => format!("{found}expected a number"),
        _ => error.message().to_owned(),
    })
}

macro_rules! table {
    ($(#[$table_doc:meta])* $name:ident { $($(#[$key_doc:meta])* $key:ident: $kind:ty = $default:expr,)* }) => {
        $(#[$table_doc])*
        #[derive(Clone, Debug, PartialEq, serde::Serialize)]
        pub struct $name {
            $($(#[$key_doc])* pub $key: $kind,)*
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($key: $default,)* }
            }
        }

        impl $crate::config::table::Table for $name {
            fn keys(&self) -> &'static [&'static str] {
                &[$(stringify!($key)),*]
            }

            fn set(&mut self, key: &str, value: toml::Value) -> Result<(), String> {
                match key {
                    $(stringify!($key) => self.$key = $crate::config::table::convert(value)?,)*
                    _ => return Err("unknown key".into()),
                }
                Ok(())
            }
        }
    };
}
pub(super) use table;

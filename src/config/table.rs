//! One declaration of a table gives its struct, its defaults and its list of keys.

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
        // serde would name Rust's types.
        Some((found, "usize" | "u64")) => format!("{found}expected a whole number, 0 or more"),
        Some((found, "u8")) => format!("{found}expected a small whole number"),
        Some((found, "f64")) => format!("{found}expected a number"),
        _ => error.message().to_owned(),
    })
}

macro_rules! table {
    ($(#[$about:meta])* $name:ident { $($(#[$note:meta])* $key:ident: $kind:ty = $default:expr,)* }) => {
        $(#[$about])*
        #[derive(Clone, Debug, PartialEq, serde::Serialize)]
        pub struct $name {
            $($(#[$note])* pub $key: $kind,)*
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

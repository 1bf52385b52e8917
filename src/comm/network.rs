//! Finds which network NCCL has chosen between nodes. NCCL has no call for that, so it is read from NCCL's log.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::sync::OnceLock;
use std::{env, fmt};

use serde::{Deserialize, Serialize};

/// NCCL's log, or why it was not captured. The file has no name, so a job that is killed leaves nothing behind.
static LOG: OnceLock<Result<File, String>> = OnceLock::new();

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Network {
    name: String,
    /// libfabric's driver, where the network is the aws-ofi-nccl plugin.
    provider: Option<String>,
}

impl Network {
    /// NCCL and libfabric both fall back to TCP without a warning where they find nothing better.
    pub fn is_tcp(&self) -> bool {
        self.name == "Socket" || matches!(self.provider.as_deref(), Some("tcp" | "sockets"))
    }

    fn in_log(log: &str) -> Option<Self> {
        let name = texts_after(log, "NCCL INFO Using network ").next()?;
        // The plugin's releases differ in the case of this word. It may log a provider even when NCCL does not use it.
        let provider = texts_after(log, "NET/OFI Selected Provider is ")
            .chain(texts_after(log, "NET/OFI Selected provider is "))
            .find_map(|text| text.split([' ', ',', ';']).next())
            .filter(|_| !matches!(name, "Socket" | "IB"));
        Some(Self { name: name.into(), provider: provider.map(String::from) })
    }
}

impl fmt::Display for Network {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.provider {
            Some(provider) => write!(formatter, "{} ({provider})", self.name),
            None => write!(formatter, "{}", self.name),
        }
    }
}

/// Turns NCCL's log on and captures it, unless the user has asked for it.
///
/// # Safety
/// No other thread may be reading the environment.
pub unsafe fn capture_log() {
    LOG.get_or_init(|| {
        let is_users_log = match env::var("NCCL_DEBUG").unwrap_or_default().to_uppercase().as_str() {
            "INFO" | "ABORT" | "TRACE" => true,
            "WARN" => env::var_os("NCCL_DEBUG_FILE").is_some(),
            _ => false,
        };
        if is_users_log {
            return Err("NCCL's log goes where you asked; with NCCL_DEBUG=INFO it has a line \"Using network\"".into());
        }
        let file = tempfile::tempfile().map_err(|error| format!("cannot make a file for NCCL's log: {error}"))?;
        // SAFETY: the caller's promise.
        unsafe {
            env::set_var("NCCL_DEBUG", "INFO");
            env::set_var("NCCL_DEBUG_SUBSYS", "INIT");
            env::set_var("NCCL_DEBUG_FILE", path_of(&file));
        }
        Ok(file)
    });
}

/// The network, or why it is unknown. Call it once NCCL has connected.
pub fn chosen() -> Result<Network, String> {
    Network::in_log(&read_log()?).ok_or("NCCL's log names none".into())
}

/// NCCL's warnings so far, if its log is captured. They often say why a plugin or an adapter was not used.
pub fn warnings() -> Vec<String> {
    let log = read_log().unwrap_or_default();
    texts_after(&log, "NCCL WARN ").map(|warning| format!("NCCL says: {warning}")).collect()
}

fn path_of(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

fn read_log() -> Result<String, String> {
    let file = LOG.get().ok_or("NCCL's log is not captured")?.as_ref()?;
    let bytes = fs::read(path_of(file)).map_err(|error| format!("cannot read NCCL's log: {error}"))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// The rest of each line that has the marker.
fn texts_after<'a>(log: &'a str, marker: &'a str) -> impl Iterator<Item = &'a str> {
    log.lines().filter_map(move |line| line.split_once(marker)).map(|(_, rest)| rest.trim())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_network_is_picked_from_the_log() {
        for (earlier, name, shown, is_tcp) in [
            ("NET/Socket : Using [0]hsn0:10.0.0.1<0>", "Socket", "Socket", true),
            ("NET/IB : Using [0]mlx5_0:1/IB", "IB", "IB", false),
            ("NET/OFI Selected Provider is cxi (found 4 nics)", "AWS Libfabric", "AWS Libfabric (cxi)", false),
            ("NET/OFI Selected provider is efa, fabric is efa (found 32 nics)", "Libfabric", "Libfabric (efa)", false),
            ("NET/OFI Selected Provider is tcp;ofi_rxm (found 1 nics)", "OFI", "OFI (tcp)", true),
            ("NET/OFI Selected Provider is tcp (found 1 nics)", "IB", "IB", false),
        ] {
            let log = format!("n1:7:7 [0] NCCL INFO {earlier}\nn1:7:7 [0] NCCL INFO Using network {name}\n");
            let network = Network::in_log(&log).unwrap();
            assert_eq!((network.to_string().as_str(), network.is_tcp()), (shown, is_tcp));
        }
        assert_eq!(Network::in_log(""), None);
    }
}

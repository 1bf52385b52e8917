//! A config's `layer_types`, which says of each layer whether it has full attention or the family's other kind.

use crate::error::Result;
use crate::model::hf_config::{HfConfig, MAX_LAYERS, MAX_POSITIONS};

pub const FULL: &str = "full_attention";
pub const SLIDING: &str = "sliding_attention";
pub const LINEAR: &str = "linear_attention";

/// For each layer, whether it is of the `other` type. Without the key, `by_default` says so from the layer's index.
pub fn layers_of_type(
    config: HfConfig,
    other: &str,
    count: usize,
    by_default: impl Fn(usize) -> bool,
) -> Result<Vec<bool>> {
    let Some(types) = config.optional::<Vec<String>>("layer_types")? else {
        return Ok((0..count).map(by_default).collect());
    };
    let is_other = |layer: usize| match types.get(layer).map(String::as_str) {
        Some(FULL) => Ok(false),
        Some(name) if name == other => Ok(true),
        name => {
            let problem = format!("layer {layer} is {}, which this config cannot have", name.unwrap_or("missing"));
            Err(config.refuse("layer_types", problem))
        }
    };
    (0..count).map(is_other).collect()
}

/// Each layer's attention window. `window` is `None` in a config whose layers cannot have one.
pub fn windows(
    config: HfConfig,
    window: Option<usize>,
    count: usize,
    slides_by_default: impl Fn(usize) -> bool,
) -> Result<Vec<Option<usize>>> {
    let Some(window) = window else {
        // This refuses a layer of any type but the full one.
        layers_of_type(config, FULL, count, |_| false)?;
        return Ok(vec![None; count]);
    };
    let slides = layers_of_type(config, SLIDING, count, slides_by_default)?;
    if slides.contains(&true) {
        config.in_bounds("sliding_window", window, MAX_POSITIONS)?;
    }
    Ok(slides.into_iter().map(|slides| slides.then_some(window)).collect())
}

/// Reads a period from `key`, and returns whether a layer comes before the last of its period.
pub fn all_but_every_nth(config: HfConfig, key: &str, default: usize) -> Result<impl Fn(usize) -> bool + use<>> {
    let period = config.size(key, default, MAX_LAYERS)?;
    Ok(move |index: usize| !(index + 1).is_multiple_of(period))
}

//! The size and depth of a value as if it were written out, with a part that it holds twice counted twice.
//!
//! Printing, comparing and dropping a value all walk it, so these two figures bound their time and their stack.

use std::fmt;
use std::sync::Arc;

use minijinja::value::{DynObject, Enumerator, Object, ObjectRepr, ValueKind};
use minijinja::{Error, State, Value};

use super::{budget, failure, pairs, text};

/// A row's JSON has at most 127 levels.
const MAX_DEPTH: usize = 200;
/// What each item of a list or a dict counts for, beside its text.
pub const ITEM_BYTES: usize = 16;

#[derive(Clone, Copy, Debug, Default)]
pub struct Size {
    pub bytes: usize,
    depth: usize,
}

/// A list or a dict that knows its size, so that it is walked only once.
#[derive(Debug)]
struct Measured {
    items: DynObject,
    size: Size,
}

impl Object for Measured {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        self.items.repr()
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.items.get_value(key)
    }

    fn get_value_by_str(self: &Arc<Self>, key: &str) -> Option<Value> {
        self.items.get_value_by_str(key)
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        self.items.enumerate()
    }

    fn enumerator_len(self: &Arc<Self>) -> Option<usize> {
        self.items.enumerator_len()
    }

    fn render(self: &Arc<Self>, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&text::of(&Value::from_dyn_object(self.items.clone())))
    }
}

fn measured(value: Value, size: Size) -> Value {
    match value.as_object() {
        Some(items) => Value::from_object(Measured { items: items.clone(), size }),
        None => value,
    }
}

/// Marks a row's data with its size.
pub fn input(value: Value) -> Value {
    let size = of_input(&value);
    measured(value, size)
}

/// The size of a row's data, which has limits of its own.
pub fn of_input(value: &Value) -> Size {
    Walk { visited: 0, max_bytes: usize::MAX }.size(value, 0).unwrap_or_default()
}

/// The size of a value that a template holds, if it is within the limits. The walk is charged as fuel.
pub fn of(state: &State, value: &Value) -> Result<Size, Error> {
    let mut walk = Walk { visited: 0, max_bytes: budget::max_bytes() };
    let size = walk.size(value, 0)?;
    state.consume_fuel(walk.visited)?;
    Ok(size)
}

/// Checks a value that a template has just built.
///
/// minijinja builds sums, slices and repeats of lists lazily, as chains that may grow without end. Here they become
/// plain lists, as they are in Python.
pub fn materialize(state: &State, value: &Value) -> Result<Value, Error> {
    if let Some(text) = value.as_str() {
        budget::check_size(text.len())?;
        return Ok(value.clone());
    }
    let size = of(state, value)?;
    let Some(object) = value.as_object().filter(|object| !object.is::<Measured>()) else { return Ok(value.clone()) };
    match value.kind() {
        ValueKind::Seq | ValueKind::Iterable if !value.is_tuple() => Ok(measured(value.try_iter()?.collect(), size)),
        ValueKind::Map if !is_engine_object(object) => Ok(measured(Value::from_pairs(pairs(value)), size)),
        _ => Ok(value.clone()),
    }
}

/// Refuses to store a value that can change. Whatever held it could grow unseen, or come to hold itself.
pub fn check_storable(value: &Value) -> Result<(), Error> {
    if value.as_object().is_some_and(can_change) {
        return Err(failure("the template puts a namespace or a loop inside another value, which is not supported"));
    }
    Ok(())
}

/// minijinja keeps these types private, so they are known by name.
fn can_change(object: &DynObject) -> bool {
    let name = object.type_name();
    name.ends_with("::Namespace") || name.ends_with("::Loop")
}

/// A namespace, a loop or a macro looks like a dict, but a copy of its items could not replace it.
fn is_engine_object(object: &DynObject) -> bool {
    can_change(object) || object.type_name().ends_with("::Macro")
}

struct Walk {
    visited: u64,
    max_bytes: usize,
}

impl Walk {
    /// `level` is the number of values around this one.
    fn size(&mut self, value: &Value, level: usize) -> Result<Size, Error> {
        let size = match value.as_object() {
            None => Size { bytes: value.as_str().map_or(0, str::len), depth: 0 },
            Some(object) => match object.downcast_ref::<Measured>() {
                Some(measured) => measured.size,
                None if level < MAX_DEPTH => self.size_of_items(object, level)?,
                None => Size { bytes: 0, depth: 1 },
            },
        };
        if level + size.depth > MAX_DEPTH {
            return Err(failure(format!("the template nests a value more than {MAX_DEPTH} levels deep")));
        }
        self.within_limit(size)
    }

    fn size_of_items(&mut self, object: &DynObject, level: usize) -> Result<Size, Error> {
        let mut total = Size { bytes: 0, depth: 1 };
        let mut add = |item: Value| {
            check_storable(&item)?;
            self.visited += 1;
            let size = self.size(&item, level + 1)?;
            total.bytes += ITEM_BYTES + size.bytes;
            total.depth = total.depth.max(1 + size.depth);
            self.within_limit(total).map(drop)
        };
        match object.repr() {
            ObjectRepr::Map => {
                if let Some(pairs) = object.try_iter_pairs() {
                    for (key, item) in pairs {
                        add(key)?;
                        add(item)?;
                    }
                }
            }
            _ => {
                if let Some(items) = object.try_iter() {
                    for item in items {
                        add(item)?;
                    }
                }
            }
        }
        Ok(total)
    }

    fn within_limit(&self, size: Size) -> Result<Size, Error> {
        if size.bytes > self.max_bytes {
            return Err(budget::too_large());
        }
        Ok(size)
    }
}

//! The Python objects of a state dict, and substitutes for the few PyTorch functions that its pickle calls.

use std::collections::HashMap;

use tch::Kind;

use super::ParseError;

const MAX_DIMENSIONS: usize = 8;

/// Anything larger than a number is an index into [`Objects`]. So copying a value costs nothing, and neither deep
/// nesting nor a cycle leads to recursion.
#[derive(Clone, Copy, Debug)]
pub enum Value {
    /// `None`, or a value that no tensor's position depends on.
    Ignored,
    Int(i64),
    Text(usize),
    /// A tuple or a list.
    Sequence(usize),
    /// Its items alternate between keys and values.
    Dict(usize),
    Global(Global),
    Storage(usize),
    Tensor(usize),
}

#[derive(Clone, Copy, Debug)]
pub enum Global {
    OrderedDict,
    TensorClass,
    StorageClass(Kind),
    RebuildTensor,
    RebuildParameter,
    /// Wraps a tensor that carries Python attributes.
    RebuildFromType,
}

impl Global {
    pub fn named(module: &str, name: &str) -> Result<Self, ParseError> {
        Ok(match (module, name) {
            ("collections", "OrderedDict") => Self::OrderedDict,
            ("torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2") => Self::RebuildTensor,
            ("torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state") => Self::RebuildParameter,
            ("torch._tensor", "_rebuild_from_type_v2") => Self::RebuildFromType,
            ("torch", "Tensor") => Self::TensorClass,
            ("torch", "DoubleStorage") => Self::StorageClass(Kind::Double),
            ("torch", "FloatStorage") => Self::StorageClass(Kind::Float),
            ("torch", "HalfStorage") => Self::StorageClass(Kind::Half),
            ("torch", "BFloat16Storage") => Self::StorageClass(Kind::BFloat16),
            ("torch", "LongStorage") => Self::StorageClass(Kind::Int64),
            ("torch", "IntStorage") => Self::StorageClass(Kind::Int),
            ("torch", "ShortStorage") => Self::StorageClass(Kind::Int16),
            ("torch", "CharStorage") => Self::StorageClass(Kind::Int8),
            ("torch", "ByteStorage") => Self::StorageClass(Kind::Uint8),
            ("torch", "BoolStorage") => Self::StorageClass(Kind::Bool),
            _ => {
                let global = format!("{module}.{name}");
                return Err(ParseError::Refused(format!(
                    "the pickle calls for {global:?}, which is never run; only a state dict of plain tensors is read"
                )));
            }
        })
    }
}

#[derive(PartialEq)]
pub struct Storage {
    pub key: String,
    pub kind: Kind,
    pub count: u64,
    pub bytes: u64,
}

/// A tensor, as a view of a storage. `storage_offset` and `strides` count elements.
pub struct View {
    pub storage: usize,
    pub storage_offset: u64,
    pub shape: Vec<u64>,
    pub strides: Vec<u64>,
    /// PyTorch would negate or conjugate the stored elements when they are used.
    pub is_neg_or_conj: bool,
}

#[derive(Default)]
pub struct Objects {
    pub storages: Vec<Storage>,
    pub views: Vec<View>,
    storage_indices: HashMap<String, usize>,
    texts: Vec<String>,
    collections: Vec<Vec<Value>>,
}

/// Appends `item` and returns its index.
fn push<T>(list: &mut Vec<T>, item: T) -> usize {
    list.push(item);
    list.len() - 1
}

fn expected(what: &str) -> ParseError {
    ParseError::damaged(format!("its pickle lacks {what} where one belongs"))
}

fn size(value: Value) -> Result<u64, ParseError> {
    match value {
        Value::Int(size @ 0..) => Ok(size as u64),
        _ => Err(expected("a size")),
    }
}

impl Objects {
    pub fn new_text(&mut self, text: String) -> Value {
        Value::Text(push(&mut self.texts, text))
    }

    pub fn new_sequence(&mut self, items: Vec<Value>) -> Value {
        Value::Sequence(push(&mut self.collections, items))
    }

    pub fn new_dict(&mut self) -> Value {
        Value::Dict(push(&mut self.collections, Vec::new()))
    }

    pub fn extend(&mut self, collection: Value, items: Vec<Value>) -> Result<(), ParseError> {
        match collection {
            Value::Sequence(index) => self.collections[index].extend(items),
            Value::Dict(index) if items.len().is_multiple_of(2) => self.collections[index].extend(items),
            _ => return Err(expected("a list or a dict")),
        }
        Ok(())
    }

    pub fn items(&self, collection: usize) -> &[Value] {
        &self.collections[collection]
    }

    pub fn text(&self, value: Value) -> Result<&str, ParseError> {
        let Value::Text(index) = value else { return Err(expected("a name")) };
        Ok(&self.texts[index])
    }

    pub fn sequence(&self, value: Value) -> Result<&[Value], ParseError> {
        let Value::Sequence(index) = value else { return Err(expected("a tuple")) };
        Ok(self.items(index))
    }

    pub fn storage_index(&self, key: &str) -> Option<usize> {
        self.storage_indices.get(key).copied()
    }

    /// Resolves a persistent id: `("storage", class, key, device, count)`, with a final `None` in the older layout.
    pub fn storage(&mut self, id: Value) -> Result<Value, ParseError> {
        let id = self.sequence(id)?;
        let ([_, Value::Global(Global::StorageClass(kind)), key, _, count]
        | [_, Value::Global(Global::StorageClass(kind)), key, _, count, Value::Ignored]) = *id
        else {
            return Err(expected("a storage"));
        };
        let count = size(count)?;
        let bytes = count.checked_mul(kind.elt_size_in_bytes() as u64).ok_or_else(|| expected("a size"))?;
        let storage = Storage { key: self.text(key)?.to_owned(), kind, count, bytes };
        match self.storage_index(&storage.key) {
            Some(index) if self.storages[index] == storage => Ok(Value::Storage(index)),
            Some(_) => Err(ParseError::damaged(format!("the storage {:?} has two types or sizes", storage.key))),
            None => {
                self.storage_indices.insert(storage.key.clone(), self.storages.len());
                Ok(Value::Storage(push(&mut self.storages, storage)))
            }
        }
    }

    /// The value that Python's `function(*arguments)` would give.
    pub fn call(&mut self, function: Value, arguments: Value) -> Result<Value, ParseError> {
        let Value::Global(function) = function else { return Err(expected("a function")) };
        let view = match (function, self.sequence(arguments)?) {
            (Global::OrderedDict, []) => return Ok(self.new_dict()),
            (Global::RebuildParameter, &[tensor @ Value::Tensor(_), ..]) => return Ok(tensor),
            (Global::RebuildTensor, arguments) => self.view(arguments)?,
            (Global::RebuildFromType, &[Value::Global(Global::RebuildTensor), _, arguments, _]) => {
                self.view(self.sequence(arguments)?)?
            }
            _ => return Err(expected("a call that builds a tensor")),
        };
        Ok(Value::Tensor(push(&mut self.views, view)))
    }

    fn view(&self, arguments: &[Value]) -> Result<View, ParseError> {
        let [Value::Storage(storage), offset, shape, strides, ref rest @ ..] = *arguments else {
            return Err(expected("a tensor"));
        };
        let shape = self.sequence(shape)?;
        let strides = self.sequence(strides)?;
        if shape.len() != strides.len() || shape.len() > MAX_DIMENSIONS {
            return Err(expected(&format!("a shape of at most {MAX_DIMENSIONS} dimensions")));
        }
        let sizes = |values: &[Value]| values.iter().copied().map(size).collect::<Result<Vec<_>, _>>();
        // The remaining arguments are `requires_grad`, the backward hooks, and a dict of the flags that are set.
        let is_neg_or_conj = matches!(*rest, [_, _, Value::Dict(flags)] if !self.items(flags).is_empty());
        Ok(View {
            storage,
            storage_offset: size(offset)?,
            shape: sizes(shape)?,
            strides: sizes(strides)?,
            is_neg_or_conj,
        })
    }
}

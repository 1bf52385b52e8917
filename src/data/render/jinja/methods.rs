//! The methods of Python's strings, lists and dicts. minijinja's `pycompat` supplies those that it implements
//! correctly.
//!
//! transformers runs templates in a sandbox that forbids changing a list or a dict, so there is no `append` or `pop`.

use std::ops::Range;
use std::sync::LazyLock;

use minijinja::value::{ArgType, Kwargs, Tuple, ValueKind, from_args};
use minijinja::{Error, State, Value};
use minijinja_contrib::pycompat;
use regex::Regex;

use super::{budget, failure, filters, format, size};

pub fn call(state: &mut State, subject: &Value, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    let answer = match (subject.as_str(), subject.kind(), method) {
        (Some(text), ..) => string_method(state, text, method, arguments)?,
        (_, ValueKind::Seq, "index" | "count") => Some(search_list(state, subject, method, arguments)?),
        (_, ValueKind::Seq | ValueKind::Map, "copy") => Some(subject.clone()),
        _ => None,
    };
    match answer {
        Some(answer) => Ok(answer),
        None => pycompat::unknown_method_callback(state, subject, method, arguments),
    }
}

fn search_list(state: &State, list: &Value, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    let (wanted, start, end): (&Value, Option<i64>, Option<i64>) = from_args(arguments)?;
    state.consume_fuel((size::of(state, list)?.bytes / size::ITEM_BYTES) as u64)?;
    let range = slice(start, end, list.len().unwrap_or(0));
    let mut found = list.try_iter()?.enumerate().filter(|(index, item)| range.contains(index) && item == wanted);
    match method {
        "count" => Ok(found.count().into()),
        _ => found.next().map(|(index, _)| index.into()).ok_or_else(|| failure("index: the value is not in the list")),
    }
}

/// Returns `None` for a method that is left to `pycompat`.
fn string_method(state: &State, text: &str, method: &str, arguments: &[Value]) -> Result<Option<Value>, Error> {
    let answer = match method {
        "find" | "rfind" | "index" | "rindex" | "count" | "startswith" | "endswith" => search(text, method, arguments)?,
        "split" | "rsplit" => split(text, method == "rsplit", arguments)?,
        "splitlines" => split_lines(text, arguments)?,
        "partition" | "rpartition" => partition(text, method == "rpartition", arguments)?,
        "strip" | "lstrip" | "rstrip" => strip(text, method, arguments)?.into(),
        "center" | "ljust" | "rjust" | "zfill" => pad(text, method, arguments)?.into(),
        "removeprefix" => text.strip_prefix(only_argument::<&str>(arguments)?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(only_argument::<&str>(arguments)?).unwrap_or(text).into(),
        "title" => title(text).into(),
        "istitle" => (text.chars().any(is_cased) && title(text) == text).into(),
        "swapcase" => recased(text, char::is_lowercase).into(),
        "isspace" => (!text.is_empty() && text.chars().all(is_space)).into(),
        "isdecimal" | "isdigit" => is_digits(text, method == "isdigit").into(),
        "format" => format::braces(state, text, arguments)?.into(),
        "join" => filters::joined(state, only_argument::<&Value>(arguments)?, text, None)?.into(),
        "replace" => replace(text, arguments)?.into(),
        _ => return Ok(None),
    };
    Ok(Some(answer))
}

fn only_argument<'a, T: ArgType<'a, Output = T>>(arguments: &'a [Value]) -> Result<T, Error> {
    let (argument,): (T,) = from_args(arguments)?;
    Ok(argument)
}

/// The indices of `[start:end]`. As in Python's searches, a start past the end is not moved back.
fn slice(start: Option<i64>, end: Option<i64>, length: usize) -> Range<usize> {
    let resolve =
        |index: i64| usize::try_from(index).unwrap_or_else(|_| length.saturating_sub(index.unsigned_abs() as usize));
    start.map_or(0, resolve)..end.map_or(length, resolve).min(length)
}

/// The methods that look for a substring. Their positions count characters, not bytes.
fn search(text: &str, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    let (wanted, start, end): (&Value, Option<i64>, Option<i64>) = from_args(arguments)?;
    let as_text = |value: &Value| if value.kind() == ValueKind::String { value.to_str() } else { None };
    let not_text = || failure(format!("{method} takes a string"));
    let mut first = 0;
    // The part of the text to search is None if the start is past the end, where not even "" is found.
    let mut part = Some(text);
    if start.is_some() || end.is_some() {
        let range = slice(start, end, text.chars().count());
        let offset = |index| text.char_indices().nth(index).map_or(text.len(), |(offset, _)| offset);
        first = range.start;
        part = (range.start <= range.end).then(|| &text[offset(range.start)..offset(range.end)]);
    }
    if matches!(method, "startswith" | "endswith") {
        let choices = if wanted.kind() == ValueKind::Seq { wanted.try_iter()?.collect() } else { vec![wanted.clone()] };
        let choices: Vec<_> = choices.iter().map(as_text).collect::<Option<_>>().ok_or_else(not_text)?;
        let fits =
            |part: &str, end: &str| if method == "endswith" { part.ends_with(end) } else { part.starts_with(end) };
        return Ok(part.is_some_and(|part| choices.iter().any(|choice| fits(part, choice))).into());
    }
    let wanted = &*as_text(wanted).ok_or_else(not_text)?;
    if method == "count" {
        return Ok(part.map_or(0, |part| part.matches(wanted).count()).into());
    }
    let position = part.and_then(|part| {
        let offset = if matches!(method, "rfind" | "rindex") { part.rfind(wanted) } else { part.find(wanted) }?;
        Some(first + part[..offset].chars().count())
    });
    match position {
        Some(position) => Ok(position.into()),
        None if matches!(method, "find" | "rfind") => Ok((-1).into()),
        None => Err(failure(format!("{method}: substring not found"))),
    }
}

/// Python counts the four ASCII separator characters as white space, and Rust does not.
fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\x1c'..='\x1f').contains(&character)
}

/// Collects the parts into a list, and fails as soon as that passes the size limit.
fn collect<'a>(parts: impl Iterator<Item = &'a str>) -> Result<Vec<Value>, Error> {
    let mut list = Vec::new();
    for part in parts {
        budget::check_size(list.len() * size::ITEM_BYTES)?;
        list.push(part.into());
    }
    Ok(list)
}

fn split(text: &str, from_right: bool, arguments: &[Value]) -> Result<Value, Error> {
    let (separator, max_splits, options): (Option<&str>, Option<i64>, Kwargs) = from_args(arguments)?;
    let separator = separator.or(options.get("sep")?);
    let max_splits = max_splits.or(options.get("maxsplit")?);
    options.assert_all_used()?;
    let max_parts = max_splits.and_then(|splits| usize::try_from(splits).ok()).map_or(usize::MAX, |splits| splits + 1);
    let mut parts = match separator {
        Some("") => return Err(failure("split: empty separator")),
        Some(separator) if from_right => collect(text.rsplitn(max_parts, separator))?,
        Some(separator) => collect(text.splitn(max_parts, separator))?,
        None => collect(words(text, max_parts, from_right))?,
    };
    if from_right {
        parts.reverse();
    }
    Ok(parts.into())
}

/// The words from one end. The last of `max_parts` is all the rest.
fn words(mut rest: &str, max_parts: usize, from_right: bool) -> impl Iterator<Item = &str> {
    (1..=max_parts).map_while(move |count| {
        rest = if from_right { rest.trim_end_matches(is_space) } else { rest.trim_start_matches(is_space) };
        let cut = if count == max_parts {
            None
        } else if from_right {
            rest.rsplit_once(is_space).map(|(before, word)| (word, before))
        } else {
            rest.split_once(is_space)
        };
        let (word, others) = cut.unwrap_or((rest, ""));
        rest = others;
        (!word.is_empty()).then_some(word)
    })
}

fn split_lines(mut rest: &str, arguments: &[Value]) -> Result<Value, Error> {
    const BREAKS: [char; 10] = ['\n', '\r', '\x0b', '\x0c', '\x1c', '\x1d', '\x1e', '\u{85}', '\u{2028}', '\u{2029}'];
    let (keep_ends, options): (Option<&Value>, Kwargs) = from_args(arguments)?;
    let keep_ends = keep_ends.or(options.get("keepends")?).is_some_and(Value::is_true);
    options.assert_all_used()?;
    let lines = std::iter::from_fn(|| {
        let length = rest.find(BREAKS).unwrap_or(rest.len());
        let ending = &rest[length..];
        let ending_length =
            if ending.starts_with("\r\n") { 2 } else { ending.chars().next().map_or(0, char::len_utf8) };
        let (line, others) = rest.split_at(length + ending_length);
        rest = others;
        (!line.is_empty()).then(|| if keep_ends { line } else { &line[..length] })
    });
    collect(lines).map(Value::from)
}

fn partition(text: &str, from_right: bool, arguments: &[Value]) -> Result<Value, Error> {
    let separator: &str = only_argument(arguments)?;
    if separator.is_empty() {
        return Err(failure("partition: empty separator"));
    }
    let halves = if from_right { text.rsplit_once(separator) } else { text.split_once(separator) };
    let parts = match halves {
        Some((before, after)) => [before, separator, after],
        None if from_right => ["", "", text],
        None => [text, "", ""],
    };
    Ok(Tuple::from(parts.map(Value::from)).into())
}

fn replace(text: &str, arguments: &[Value]) -> Result<String, Error> {
    let (old, new, count): (&str, &str, Option<i64>) = from_args(arguments)?;
    let count = count.and_then(|count| usize::try_from(count).ok()).unwrap_or(usize::MAX);
    if new.len() > old.len() {
        budget::check_size(text.matches(old).take(count).count().saturating_mul(new.len()))?;
    }
    Ok(text.replacen(old, new, count))
}

fn strip<'a>(text: &'a str, method: &str, arguments: &[Value]) -> Result<&'a str, Error> {
    let characters: Option<&str> = only_argument(arguments)?;
    let characters = characters.map(|characters| characters.chars().collect::<std::collections::BTreeSet<_>>());
    let is_stripped = |character| {
        characters.as_ref().map_or_else(|| is_space(character), |characters| characters.contains(&character))
    };
    Ok(match method {
        "lstrip" => text.trim_start_matches(is_stripped),
        "rstrip" => text.trim_end_matches(is_stripped),
        _ => text.trim_matches(is_stripped),
    })
}

fn pad(text: &str, method: &str, arguments: &[Value]) -> Result<String, Error> {
    let (width, fill): (i64, Option<char>) = from_args(arguments)?;
    let width = usize::try_from(width).unwrap_or(0);
    budget::check_size(width)?;
    let missing = width.saturating_sub(text.chars().count());
    if method == "zfill" {
        let (sign, digits) = text.split_at(usize::from(text.starts_with(['+', '-'])));
        return Ok([sign, &"0".repeat(missing), digits].concat());
    }
    let left = match method {
        "ljust" => 0,
        "rjust" => missing,
        // As in Python, padding that does not split evenly has its extra character on the left if the width is odd.
        _ => missing / 2 + (missing & width & 1),
    };
    let fill = fill.unwrap_or(' ').to_string();
    Ok([&fill.repeat(left), text, &fill.repeat(missing - left)].concat())
}

fn is_cased(character: char) -> bool {
    character.is_lowercase() || character.is_uppercase()
}

/// `is_upper` says of each character in turn which case it gets.
fn recased(text: &str, mut is_upper: impl FnMut(char) -> bool) -> String {
    let mut recased = String::with_capacity(text.len());
    for character in text.chars() {
        if is_upper(character) {
            recased.extend(character.to_uppercase())
        } else {
            recased.extend(character.to_lowercase())
        }
    }
    recased
}

/// Unlike Jinja's `title` filter, the method starts a word after anything that has no case.
fn title(text: &str) -> String {
    let mut follows_cased = false;
    recased(text, |character| {
        let starts_word = !follows_cased;
        follows_cased = is_cased(character);
        starts_word
    })
}

fn is_digits(text: &str, with_superscripts: bool) -> bool {
    static DECIMALS: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"^\d+$").expect("a valid pattern"));
    static DIGITS: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"^[\d²³¹⁰⁴-⁹₀-₉①-⑨]+$").expect("a valid pattern"));
    if with_superscripts { DIGITS.is_match(text) } else { DECIMALS.is_match(text) }
}

//! The names that files give to the speakers of a conversation.

pub const ASSISTANT: &str = "assistant";
const SYSTEM: &str = "system";
pub const TOOL: &str = "tool";
const CALL: &str = "function_call";
/// The names for a system message, the usual one first.
pub const SYSTEM_NAMES: [&str; 2] = [SYSTEM, "developer"];
/// The names for a tool's result, the usual one first.
pub const TOOL_NAMES: [&str; 7] =
    [TOOL, "function", "observation", "tool_response", "function_response", "ipython", "environment"];
/// The names for a turn whose content is the JSON of a call.
pub const CALL_NAMES: [&str; 2] = [CALL, "tool_call"];
const OTHER_NAMES_OF_USER: [&str; 2] = ["human", "prompter"];
const OTHER_NAMES_OF_ASSISTANT: [&str; 6] = ["gpt", "chatgpt", "model", "bot", "chatbot", "ai"];

/// The role of ShareGPT's `from`.
pub fn of_speaker(speaker: &str) -> Result<&'static str, String> {
    Ok(match &*speaker.to_lowercase() {
        name if name == "user" || OTHER_NAMES_OF_USER.contains(&name) => "user",
        name if name == ASSISTANT || OTHER_NAMES_OF_ASSISTANT.contains(&name) => ASSISTANT,
        name if SYSTEM_NAMES.contains(&name) => SYSTEM,
        name if TOOL_NAMES.contains(&name) => TOOL,
        name if CALL_NAMES.contains(&name) => CALL,
        _ => return Err(format!("`from` is {speaker:?}, not human, gpt, system, function_call or observation")),
    })
}

fn all() -> impl Iterator<Item = &'static str> {
    ["user", ASSISTANT].into_iter().chain(SYSTEM_NAMES).chain(TOOL_NAMES).chain(CALL_NAMES)
}

/// The role that `role` is a misspelling of, or another name for. None for a known role, and for a custom one.
pub fn meant_by(role: &str) -> Option<&'static str> {
    if all().any(|known| known == role) {
        return None;
    }
    let role = role.trim().to_lowercase();
    if OTHER_NAMES_OF_USER.contains(&&*role) {
        return Some("user");
    }
    if OTHER_NAMES_OF_ASSISTANT.contains(&&*role) {
        return Some(ASSISTANT);
    }
    // This is one letter from "ipython", but some files use it as a custom role.
    if role == "python" {
        return None;
    }
    all().find(|known| {
        let max_typos = if known.len() > 6 { 2 } else { 1 };
        role.len().abs_diff(known.len()) <= max_typos && strsim::damerau_levenshtein(&role, known) <= max_typos
    })
}

/// Whether `role` is a known one, or is meant to be.
pub fn is_usual(role: &str) -> bool {
    all().any(|known| known == role) || meant_by(role).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_one_typo_in_a_usual_role_is_traced_to_it() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..500 {
            let role = random.choice(["system", "user", "assistant", "tool"]).unwrap();
            let mut letters: Vec<_> = role.chars().collect();
            let index = random.usize(..letters.len() - 1);
            match random.u8(..5) {
                0 => drop(letters.remove(index)),
                1 => letters.insert(index, random.lowercase()),
                2 => letters.swap(index, index + 1),
                3 => letters[index] = letters[index].to_ascii_uppercase(),
                _ => letters.push(' '),
            }
            let typed = String::from_iter(letters);
            assert_eq!(meant_by(&typed), (typed != role).then_some(role), "{typed}");
        }
    }

    #[test]
    fn a_custom_role_is_not_taken_for_a_typo() {
        for role in ["narrator", "context", "document", "critic", "python", "ipython", "developer"] {
            assert_eq!(meant_by(role), None, "{role}");
        }
    }
}

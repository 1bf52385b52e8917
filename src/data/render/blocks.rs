//! Finds the labels where a template has `{% generation %}` blocks. What those blocks write is trained, except in turns
//! that are only context.

use std::ops::Range;

use super::conversation::Conversation;
use super::message::Message;
use super::template::Rendered;

/// The byte ranges of `whole` to train. `render(count)` renders the first `count` messages.
pub fn trained_spans(
    conversation: &Conversation,
    whole: &Rendered,
    render: impl Fn(usize) -> Result<Rendered, String>,
) -> Result<Vec<Range<usize>>, String> {
    let mut spans = whole.marked.clone();
    let mut end = 0;
    for run in conversation.messages.chunk_by(|a, b| a.is_context == b.is_context) {
        let messages = end..end + run.len();
        end = messages.end;
        if !run[0].is_context || !run.iter().any(Message::is_assistant) {
            continue;
        }
        let position = |count| position_after(count, &conversation.messages, whole, &render);
        let context = position(messages.start)?..position(messages.end)?;
        // A block may run on over several messages, so its parts before and after the context are kept.
        let mut outside = Vec::new();
        for span in &spans {
            outside.push(span.start..span.end.min(context.start));
            outside.push(span.start.max(context.end)..span.end);
        }
        outside.retain(|span| !span.is_empty());
        spans = outside;
    }
    Ok(spans)
}

/// An offset in `whole` that has the blocks of the first `count` messages before it, and those of the others after it.
fn position_after(
    count: usize,
    messages: &[Message],
    whole: &Rendered,
    render: impl Fn(usize) -> Result<Rendered, String>,
) -> Result<usize, String> {
    let answers = |messages: &[Message]| messages.iter().filter(|message| message.is_assistant()).count();
    let answers_before = answers(&messages[..count]);
    if answers_before == 0 {
        return Ok(0);
    }
    if count == messages.len() {
        return Ok(whole.text.len());
    }
    let shorter = render(count)?;
    if whole.text.starts_with(&shorter.text) {
        return Ok(shorter.text.len());
    }
    // The template writes a turn differently when more follow it, so the blocks must be counted. It may write the same
    // number of blocks for each answer.
    let per_answer = whole.marked.len() / answers(messages);
    if per_answer > 0
        && whole.marked.len() == per_answer * answers(messages)
        && shorter.marked.len() == per_answer * answers_before
    {
        return Ok(whole.marked[shorter.marked.len() - 1].end);
    }
    // Or it has a block for each answer, and one more that ends the conversation.
    let is_unchanged = |block: &Range<usize>| whole.text.starts_with(&shorter.text[..block.end]);
    let blocks = shorter.marked.iter().zip(&whole.marked);
    let shared_blocks = blocks.take_while(|(block, in_whole)| block == in_whole && is_unchanged(block)).count();
    if shared_blocks == answers_before
        && shorter.marked.len() <= answers_before + 1
        && whole.marked.len() <= answers(messages) + 1
    {
        return Ok(whole.marked[answers_before - 1].end);
    }
    Err(format!(
        "message {count}: cannot tell which of the chat template's {{% generation %}} blocks belong to the turns that \
         are only context. Give data.chat_template a template with one block for each of the assistant's turns"
    ))
}

//! Where the turns lie in what a template writes.

use super::*;

/// Shows reasoning only in the last turn, and opens it in the prompt.
const REASONING: &str = "{% for m in messages %}<|im_start|>{{ m.role }}:\
    {% if m.role == 'assistant' and loop.last %}<think>{{ m.thinking }}</think>{% endif %}{{ m.content }}<|im_end|>;\
    {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:<think>{% endif %}";
/// Has no prompt of its own, and moves the system message to the last question.
const BRACKETS: &str = "{% for m in messages[1:] %}{% if m.role == 'user' %}[Q]\
    {% if loop.revindex <= 2 %}{{ messages[0].content }}{% endif %}{{ m.content }}[/Q]\
    {% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}";

#[test]
fn the_built_in_templates_write_their_formats() {
    let row = chat(&[("user", "q "), ("assistant", "\nx")]);
    let chatml = "<|im_start|>user\nq <|im_end|>\n<|im_start|>assistant\n⟦\nx<|im_end|>⟧\n";
    assert_eq!(show("chat_template = 'chatml'", None, row.clone()).unwrap().text, chatml);
    let llama3 = "<s><|start_header_id|>user<|end_header_id|>\n\nq<|eot_id|>\
                  <|start_header_id|>assistant<|end_header_id|>\n\n⟦x<|eot_id|>⟧";
    assert_eq!(show("chat_template = 'llama3'", None, row).unwrap().text, llama3);
}

#[test]
fn a_token_that_straddles_the_header_is_a_label() {
    let template = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}\
                    {{ 'assistant: ' if add_generation_prompt }}";
    let row = chat(&[("user", "q"), ("assistant", "ab")]);
    assert_eq!(show("", Some(template), row).unwrap().text, "user: q</s>assistant:⟦ ab</s>⟧");
}

#[test]
fn turns_are_found_where_the_template_rewrites_earlier_ones() {
    let mut row = two_answers();
    row["messages"][2]["reasoning"] = "early".into();
    row["messages"][4]["reasoning_content"] = "late".into();
    let ShownRow { text, diagnostics } = show("", Some(REASONING), row).unwrap();
    assert!(text.ends_with(
        ":⟦x<|im_end|>⟧;<|im_start|>user:r<|im_end|>;<|im_start|>assistant:<think>⟦late</think>y<|im_end|>⟧;"
    ));
    assert_eq!(diagnostics, ["reasoning"]);
    assert_eq!(show("", Some(BRACKETS), two_answers()).unwrap().text, "[Q]q[/Q]⟦ x</s>⟧[Q]Sr[/Q]⟦ y</s>⟧");
}

#[test]
fn an_eos_at_the_very_end_does_not_end_an_earlier_turn() {
    let template = "{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}</s>";
    let template = template.replace("</s>", "{{ 'assistant:' if add_generation_prompt else eos_token }}");
    let row = chat(&[("user", "q"), ("assistant", "x"), ("user", "r")]);
    assert_eq!(show("", Some(&template), row).unwrap().text, "user:q\nassistant:⟦x⟧\nuser:r\n</s>");
}

#[test]
fn whatever_the_messages_quote_the_labels_are_correct_or_the_row_is_refused() {
    let parts = ["x", "y", "<|im_end|>", "<|im_start|>assistant:", "<think>", ";", "é"];
    let mut random = fastrand::Rng::with_seed(7);
    let mut refused = 0;
    let without_rewrites = REASONING.replace("loop.last", "false").replace("assistant:<think>", "assistant:");
    for _ in 0..150 {
        let mut random_text =
            || (0..random.usize(1..3)).map(|_| parts[random.usize(..parts.len())]).collect::<String>();
        let q = &random_text();
        let x = &random_text();
        let r = &random_text();
        let y = &random_text();
        let row = chat(&[("user", q), ("assistant", x), ("user", r), ("assistant", y)]);
        let labels = |text: String| text.split(['⟦', '⟧']).skip(1).step_by(2).map(str::to_owned).collect::<Vec<_>>();
        let ended = |text: &str| format!("{text}<|im_end|>");
        assert_eq!(labels(show("", Some(&without_rewrites), row.clone()).unwrap().text), [ended(x), ended(y)]);
        match show("", Some(REASONING), row) {
            Ok(ShownRow { text, .. }) => assert_eq!(
                labels(text),
                [ended(x.strip_prefix("<think>").unwrap_or(x)), ended(&format!("</think>{y}"))]
            ),
            Err(message) => refused += usize::from(message.contains("{% generation %}")),
        }
    }
    assert!((1..100).contains(&refused));
}

#[test]
fn generation_blocks_win() {
    let template = "{% for m in messages %}\r\n  {%- generation -%} {{ m.role[0] }} {%- endgeneration %}\r\n\
                    {{ m.content }}{% endfor %}";
    assert_eq!(show("", Some(template), two_answers()).unwrap().text, "⟦s⟧S⟦u⟧q⟦a⟧x⟦u⟧r⟦a⟧y");
}

#[test]
fn an_earlier_turn_ends_though_the_last_is_left_open() {
    let template = "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}\
                    {{ '<|im_end|>;' if add_generation_prompt or not loop.last }}{% endfor %}\
                    {{ '<|im_start|>assistant:' if add_generation_prompt }}";
    let text = show("", Some(template), two_answers()).unwrap().text;
    assert!(text.ends_with(":⟦x<|im_end|>⟧;<|im_start|>user:r<|im_end|>;<|im_start|>assistant:⟦y⟧"), "{text}");
}

#[test]
fn a_turn_that_two_tokens_close_is_trained_through_both() {
    let template = "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}\
                    {{ '<|im_end|>' if m.role == 'assistant' }}</s>{% endfor %}";
    let text = show("", Some(template), two_answers()).unwrap().text;
    assert!(text.contains(":⟦x<|im_end|></s>⟧<|im_start|>") && text.ends_with(":⟦y<|im_end|></s>⟧"), "{text}");
}

#[test]
fn a_turn_with_no_end_is_found_though_its_reasoning_is_dropped() {
    let template = "{% for m in messages %}<|im_start|>{{ m.role }}:{% if m.role == 'assistant' %}\
                    <think>{{ m.thinking if loop.last }}</think>{% endif %}{{ m.content }}{% endfor %}\
                    {{ '<|im_start|>assistant:' if add_generation_prompt }}";
    let mut row = two_answers();
    row["messages"][2]["thinking"] = "early".into();
    let text = show("", Some(template), row).unwrap().text;
    assert!(text.contains(":⟦<think></think>x⟧<|im_start|>user:r"), "{text}");
}

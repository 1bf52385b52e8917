use super::*;
use crate::data::describe::marked;
use crate::hub::testing::{MARKERS, model_with};

/// Shows reasoning only in the last turn, and opens it in the prompt.
const REASONING: &str = "{% for m in messages %}<|im_start|>{{ m.role }}:\
    {% if m.role == 'assistant' and loop.last %}<think>{{ m.thinking }}</think>{% endif %}{{ m.content }}<|im_end|>;\
    {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:<think>{% endif %}";
/// Has no prompt of its own, and moves the system message to the last question.
const BRACKETS: &str = "{% for m in messages[1:] %}{% if m.role == 'user' %}[Q]\
    {% if loop.revindex <= 2 %}{{ messages[0].content }}{% endif %}{{ m.content }}[/Q]\
    {% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}";

/// The row, decoded with its labels marked, and what was left out.
fn show(settings: &str, template: Option<&str>, row: Value) -> Result<(String, Vec<String>), String> {
    let (dir, model) = model_with(&MARKERS);
    let path = dir.path().join("rows.jsonl");
    std::fs::write(&path, row.to_string()).unwrap();
    let template = template.unwrap_or("{% for m in messages %}{{ m.role }}={{ m.content }}</s>{% endfor %}");
    std::fs::write(dir.path().join("chat_template.jinja"), template).unwrap();
    let config =
        config::Config::from_table(format!("model.path = 'm'\n[data]\n{settings}").parse().unwrap(), &[]).unwrap();
    let encoder = Encoder::new(&config.data, Split::Train, &[Source::new(path).unwrap()], &model, "2024-02-29");
    let (row, left_out) =
        encoder.map_err(|error| error.to_string())?.encode(0, Content::Json(row.to_string().into()))?;
    let tokenizer = (!settings.starts_with("tokens")).then(|| Tokenizer::load(&model).unwrap());
    Ok((marked(&row, tokenizer.as_ref()), left_out))
}

fn chat(turns: &[(&str, &str)]) -> Value {
    json!({"messages": turns.iter().map(|(role, text)| conversation::message(role, *text)).collect::<Vec<_>>()})
}

fn two_exchanges() -> Value {
    chat(&[("system", "S"), ("user", "q"), ("assistant", "x"), ("user", "r"), ("assistant", "y")])
}

#[test]
fn every_shape_gives_the_same_exchange() {
    let part = |text| json!([{"type": "text", "text": text}]);
    for (settings, row) in [
        ("", chat(&[("user", "q"), ("assistant", "18")])),
        ("", json!({"messages": [{"role": "user", "content": part("q")}, {"role": "assistant", "content": 18}]})),
        ("", json!({"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "18"}]})),
        ("", json!({"prompt": "q", "completion": 18, "text": "not this"})),
        ("", json!({"prompt": [{"role": "user", "content": "q"}], "response": "18"})),
        ("", json!({"instruction": "q", "input": "", "output": "18"})),
        ("messages = 'a.messages'", json!({"a": chat(&[("user", "q"), ("assistant", "18")])})),
        ("messages = 'a'", json!({"a": chat(&[("user", "q"), ("assistant", "18")])["messages"].to_string()})),
        (
            "system = '{{ s | default(\"\") }}'\n\
             prompt = '{{ row[\"the q\"] }}{% if s %}!{% endif %}'\n\
             response = '{{ a.b }}'",
            json!({"the q": "q", "a": {"b": 18}, "s": null}),
        ),
    ] {
        assert_eq!(show(settings, None, row.clone()), Ok(("user=q</s>assistant=⟦18</s>⟧".into(), vec![])), "{row}");
    }
    let alpaca = show("", None, json!({"instruction": "q", "input": "r", "output": "x"}));
    assert_eq!(alpaca.unwrap().0, "user=q\n\nr</s>assistant=⟦x</s>⟧");
    assert_eq!(show("text = '{{ row }}'", None, json!({"row": "{{ x }}"})).unwrap().0, "⟦<s>{{ x }}</s>⟧");
}

#[test]
fn token_rows_follow_their_labels_and_lose_their_padding() {
    let row = json!({"ids": [5, 6, 7, 0], "labels": [-100, -100, 7, 0], "attention_mask": [1, 1, 1, 0]});
    assert_eq!(show("tokens = 'ids'", None, row).unwrap().0, "[5, 6]⟦[7]⟧");
}

#[test]
fn bad_rows_and_settings_are_named() {
    let exchange = "prompt = '{{ q }}'\nresponse = '{{ a ~ b | trim }}'";
    for (settings, row, words) in [
        (exchange, json!({"q": "q", "a": "x", "b": null}), "`b` is missing or null"),
        (exchange, json!({"q": "q", "b": "x"}), "`a` is missing or null"),
        ("text = '{{ a[0] }}'", json!({"a": [null]}), "null"),
        ("text = 'a'", json!({"a": "x"}), "{{ a }}"),
        ("text = '{{ a'", json!({"a": "x"}), "data.text: is not valid Jinja"),
        ("", json!({"question": "q"}), "[\"question\"]"),
        ("", json!({"prompt": "q", "completion": null}), "`completion` is missing or null"),
        ("", json!({"messages": [{"role": "user", "content": null}]}), "message 1: the field `content`"),
        ("", json!({"messages": [{"role": "user", "content": [{"type": "image"}]}]}), "not text"),
        ("", chat(&[("user", "q"), ("Assistant", "x")]), "\"Assistant\""),
        ("", chat(&[("user", "q"); 2001]), "limit is 2000"),
        ("", json!({"input_ids": [1, 2], "labels": [2, -100]}), "not shifted"),
        ("", json!({"input_ids": [1, 2], "labels": [1]}), "has 1 values"),
        ("", json!({"input_ids": [1.5]}), "1.5"),
        ("chat_template = 'chatml'", json!({"text": "x"}), "data.chat_template: would have no effect"),
        ("chat_template = 'chatlm'", two_exchanges(), "not a file"),
        ("template_args.thinking = true", two_exchanges(), "data.template_args.thinking"),
    ] {
        let message = show(settings, None, row).unwrap_err();
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn the_built_in_templates_write_their_formats() {
    let row = chat(&[("user", "q "), ("assistant", "\nx")]);
    let chatml = "<|im_start|>user\nq <|im_end|>\n<|im_start|>assistant\n⟦\nx<|im_end|>⟧\n";
    assert_eq!(show("chat_template = 'chatml'", None, row.clone()).unwrap().0, chatml);
    let llama3 = "<s><|start_header_id|>user<|end_header_id|>\n\nq<|eot_id|>\
                  <|start_header_id|>assistant<|end_header_id|>\n\n⟦x<|eot_id|>⟧";
    assert_eq!(show("chat_template = 'llama3'", None, row).unwrap().0, llama3);
}

#[test]
fn a_token_that_straddles_the_header_is_a_label() {
    let template = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}\
                    {{ 'assistant: ' if add_generation_prompt }}";
    let row = chat(&[("user", "q"), ("assistant", "ab")]);
    assert_eq!(show("", Some(template), row).unwrap().0, "user: q</s>assistant:⟦ ab</s>⟧");
}

#[test]
fn turns_are_found_where_the_template_rewrites_earlier_ones() {
    let mut row = two_exchanges();
    (row["messages"][2]["reasoning"], row["messages"][4]["reasoning_content"]) = ("early".into(), "late".into());
    let (text, left_out) = show("", Some(REASONING), row).unwrap();
    assert!(text.ends_with(
        ":⟦x<|im_end|>⟧;<|im_start|>user:r<|im_end|>;<|im_start|>assistant:<think>⟦late</think>y<|im_end|>⟧;"
    ));
    assert_eq!(left_out, ["reasoning"]);
    assert_eq!(show("", Some(BRACKETS), two_exchanges()).unwrap().0, "[Q]q[/Q]⟦ x</s>⟧[Q]Sr[/Q]⟦ y</s>⟧");
}

#[test]
fn an_eos_at_the_very_end_does_not_end_an_earlier_turn() {
    let template = "{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}</s>";
    let template = template.replace("</s>", "{{ 'assistant:' if add_generation_prompt else eos_token }}");
    let row = chat(&[("user", "q"), ("assistant", "x"), ("user", "r")]);
    assert_eq!(show("", Some(&template), row).unwrap().0, "user:q\nassistant:⟦x⟧\nuser:r\n</s>");
}

#[test]
fn whatever_the_messages_quote_the_labels_are_right_or_the_row_is_refused() {
    let parts = ["x", "y", "<|im_end|>", "<|im_start|>assistant:", "<think>", ";", "é"];
    let (mut random, mut refused) = (fastrand::Rng::with_seed(7), 0);
    let steady = REASONING.replace("loop.last", "false").replace("assistant:<think>", "assistant:");
    for _ in 0..150 {
        let texts =
            [(); 4].map(|()| (0..random.usize(1..3)).map(|_| parts[random.usize(..parts.len())]).collect::<String>());
        let [q, x, r, y] = &texts;
        let row = chat(&[("user", q), ("assistant", x), ("user", r), ("assistant", y)]);
        let labels = |text: String| text.split(['⟦', '⟧']).skip(1).step_by(2).map(str::to_owned).collect::<Vec<_>>();
        let ended = |text: &str| format!("{text}<|im_end|>");
        assert_eq!(labels(show("", Some(&steady), row.clone()).unwrap().0), [ended(x), ended(y)]);
        match show("", Some(REASONING), row) {
            Ok((text, _)) => assert_eq!(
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
    assert_eq!(show("", Some(template), two_exchanges()).unwrap().0, "⟦s⟧S⟦u⟧q⟦a⟧x⟦u⟧r⟦a⟧y");
}

#[test]
fn a_template_sees_tools_parsed_arguments_the_date_and_the_users_arguments() {
    let template = "{{ strftime_now('%d %b %Y') }}{{ tone }}{{ tools | tojson }}{% for m in messages %}|{{ m.content }}\
                    {% for call in m.tool_calls %}{{ call.function.arguments.n + 1 }}{% endfor %}</s>{% endfor %}";
    let call = json!({"function": {"name": "f", "arguments": "{\"n\": 1}"}});
    let messages =
        json!([{"role": "user", "content": "q"}, {"role": "assistant", "content": null, "tool_calls": [call]}]);
    let (text, left_out) =
        show("template_args.tone = '!'", Some(template), json!({"messages": messages, "tools": "[{\"name\": \"g\"}]"}))
            .unwrap();
    assert_eq!((&*text, left_out), ("29 Feb 2024![{\"name\": \"g\"}]|q</s>|⟦2</s>⟧", vec!["tool calls".into()]));
}

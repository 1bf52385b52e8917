//! Which fields of a row make its example.

use super::*;

#[test]
fn every_shape_gives_the_same_prompt_and_response() {
    let part = |text| json!([{"type": "text", "text": text}]);
    for (settings, row) in [
        ("", chat(&[("user", "q"), ("assistant", "18")])),
        ("", json!({"messages": [{"role": "user", "content": part("q")}, {"role": "assistant", "content": 18}]})),
        ("", json!({"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "18"}]})),
        ("", json!({"prompt": "q", "completion": 18, "text": "not this"})),
        ("", json!({"prompt": [{"role": "user", "content": "q"}], "response": "18"})),
        ("", json!({"instruction": "q", "input": "", "output": "18"})),
        ("", json!({"Instruction": "q", "OUTPUT": "18"})),
        ("", json!({"query": "q", "response": "18", "history": [], "system": "", "tools": "[]", "images": null})),
        ("", json!({"conversation": [{"human": "q", "assistant": "18"}]})),
        ("", json!({"messages": [{"Role": "user", "Content": "q"}, {"role": "assistant", "refusal": "18"}]})),
        ("", json!({"prompt": turns(&[("user", "q")]).to_string(), "completion": "18", "label": true})),
        ("messages = 'a.messages'", json!({"a": chat(&[("user", "q"), ("assistant", "18")])})),
        ("messages = 'a'", json!({"a": chat(&[("user", "q"), ("assistant", "18")])["messages"].to_string()})),
        (
            "system = '{{ s | default(\"\") }}'\n\
             prompt = '{{ row[\"the q\"] }}{% if s %}!{% endif %}'\n\
             response = '{{ a.b }}'",
            json!({"the q": "q", "a": {"b": 18}, "s": null}),
        ),
    ] {
        assert_eq!(show(settings, None, row.clone()), no_warnings("user=q</s>assistant=⟦18</s>⟧"), "{row}");
    }
    let alpaca = show("", None, json!({"instruction": "q", "input": "r", "output": "x"}));
    assert_eq!(alpaca.unwrap().text, "user=q\n\nr</s>assistant=⟦x</s>⟧");
    assert_eq!(show("text = '{{ row }}'", None, json!({"row": "{{ x }}"})).unwrap().text, "⟦<s>{{ x }}</s>⟧");
}

#[test]
fn bad_rows_and_settings_are_named() {
    let prompt_response = "prompt = '{{ q }}'\nresponse = '{{ a ~ b | trim }}'";
    for (settings, row, words) in [
        (prompt_response, json!({"q": "q", "a": "x", "b": null}), "`b` is missing or null"),
        (prompt_response, json!({"q": "q", "b": "x"}), "`a` is missing or null"),
        ("text = '{{ a[0] }}'", json!({"a": [null]}), "null"),
        ("text = 'a'", json!({"a": "x"}), "{{ a }}"),
        ("text = '{{ a'", json!({"a": "x"}), "data.text: is not valid Jinja"),
        ("", json!({"question": "q"}), "[\"question\"]"),
        ("", json!({"prompt": "q", "completion": null}), "`completion` is missing or null"),
        ("", json!({"messages": [{"role": "user", "content": null}]}), "message 1: the field `content`"),
        ("", json!({"messages": [{"role": "user", "content": [{"type": "image"}]}]}), "not text"),
        ("", json!({"messages": [{"role": "user", "content": [{"image": "a.png", "text": "hi"}]}]}), "`image`"),
        ("", json!({"messages": [{"role": "user", "content": "hi", "videos": ["a.mp4"]}]}), "`videos`"),
        ("", json!({"messages": [{"role": "tool", "content": [{"type": "input_image"}]}]}), "input_image"),
        ("", chat(&[("user", "q"), ("Assistant", "x")]), "\"Assistant\""),
        ("", chat(&[("", "q"), ("assistant", "x")]), "message 1: the field `role`"),
        ("", chat(&[("user", "q"); 2001]), "limit is 2000"),
        ("", json!({"input_ids": [1, 2], "labels": [2, -100]}), "not shifted"),
        ("", json!({"input_ids": [1, 2], "labels": [1]}), "has 1 values"),
        ("", json!({"input_ids": [1.5]}), "1.5"),
        ("chat_template = 'chatml'", json!({"text": "x"}), "data.chat_template: would have no effect"),
        ("chat_template = 'chatlm'", two_answers(), "not a file"),
        ("template_args.thinking = true", two_answers(), "data.template_args.thinking"),
    ] {
        assert_refused(show(settings, None, row), words);
    }
}

#[test]
fn system_and_history_columns_are_part_of_the_conversation() {
    let whole = "system=S</s>user=q</s>assistant=⟦x</s>⟧user=r</s>assistant=⟦y</s>⟧";
    let last = turns(&[("user", "r"), ("assistant", "y")]);
    let history = json!([["q", "x"]]);
    for row in [
        json!({"system": "S", "history": history, "instruction": "r", "output": "y"}),
        json!({"System": "S", "History": history.to_string(), "prompt": "r", "response": "y"}),
        json!({"system_prompt": "S", "history": turns(&[("user", "q"), ("assistant", "x")]), "messages": last}),
        with(two_answers(), json!({"system": "S", "history": history})),
    ] {
        assert_eq!(show("", None, row.clone()), no_warnings(whole), "{row}");
        assert_eq!(show_csv("", row.clone()), no_warnings(whole), "{row}");
    }
    assert_warned(show("", None, with(two_answers(), json!({"system": "T"}))), whole, "`system` gives way");
}

#[test]
fn a_setting_wins_over_the_columns_and_says_so() {
    let row = json!({"q": "q", "a": "x", "system": "S", "input_ids": [5, 6], "labels": [5, 6]});
    let prompt_response = "prompt = '{{ q }}'\nresponse = '{{ a }}'";
    for column in ["`system`", "`input_ids`"] {
        assert_warned(show(prompt_response, None, row.clone()), "user=q</s>assistant=⟦x</s>⟧", column);
    }
    assert_eq!(show("text = '{{ a }}'", None, row), no_warnings("⟦<s>x</s>⟧"));

    let wordy = "prompt = '{{ q }} system label'\nresponse = '{{ a }}'";
    for (name, cell) in [("System", "S"), ("label", "False"), ("kto_tag", "0"), ("loss_mask", "[0, 1]")] {
        let shown = show_csv(wordy, json!({"q": "q", "a": "x", name: cell}));
        assert_warned(shown, "user=q system label</s>assistant=⟦x</s>⟧", &format!("`{name}` is not used"));
    }
    let ends_in_question = turns(&[("user", "q"), ("assistant", "x"), ("user", "r")]);
    for (name, value) in [("label", json!(0)), ("loss_mask", json!([0, 1, 0])), ("completion", json!("y"))] {
        let shown = show("messages = 'm'", None, json!({"m": ends_in_question, name: value}));
        assert_warned(shown, "user=q</s>assistant=⟦x</s>⟧user=r</s>", &format!("`{name}`"));
    }
}

#[test]
fn a_rows_own_arguments_reach_the_template() {
    let template = format!("{{{{ 'quick ' if enable_thinking is false }}}}{PLAIN_TEMPLATE}");
    let show = |settings, more| show(settings, Some(&template), with(json!({"prompt": "q", "response": "x"}), more));
    let plain = "user=q</s>assistant=⟦x</s>⟧";
    let off = json!({"enable_thinking": false});
    for more in [json!({"chat_template_kwargs": off}), json!({"chat_template_kwargs": off.to_string()}), off.clone()] {
        assert_eq!(show("", more), no_warnings(&format!("quick {plain}")));
    }
    assert_eq!(show("", json!({"chat_template_kwargs": {"enable_thinking": null}})), no_warnings(plain));
    assert_warned(show("template_args.enable_thinking = true", off), plain, "gives way to data.template_args");
    assert_warned(show("", json!({"chat_template_kwargs": {"effort": "low"}})), plain, "`effort`");
    assert_refused(show("", json!({"chat_template_kwargs": {"add_generation_prompt": true}})), "cannot set");
}

#[test]
fn columns_that_cannot_be_obeyed_are_refused_by_name() {
    let prompt_response = json!({"prompt": "q", "completion": "x"});
    for (settings, row, words) in [
        ("", with(prompt_response.clone(), json!({"images": ["cat.png"]})), "`images`"),
        ("", with(prompt_response.clone(), json!({"labels": [1, -100]})), "no `input_ids`"),
        ("", json!({"text": "q x", "system": "S"}), "`system` is not part of `text`"),
        ("", json!({"prompt": "q", "chosen": "x", "rejected": "y"}), "preference pair"),
        ("", with(chat(&[("user", "q")]), json!({"completion": "x"})), "`completion` would not be trained"),
        ("", with(chat(&[("user", "q")]), json!({"chosen": "x", "rejected": "y"})), "`chosen` would not be trained"),
        ("", with(prompt_response.clone(), json!({"history": "It was built in 1850."})), "rename it"),
        ("chat_template = 'chatml'", with(two_answers(), json!({"loss_mask": [0, 0, 0, 0, 1]})), "no `input_ids`"),
        ("raw = true", with(prompt_response, json!({"system": "S"})), "`system` needs a chat template"),
        ("raw = true", json!({"prompt": turns(&[("user", "q")]), "completion": "x"}), "data.raw"),
        ("raw = true", two_answers(), "data.raw: would have no effect"),
    ] {
        assert_refused(show(settings, None, row), words);
    }
    for harmless in [json!({"system": "S"}), json!({"image": false}), json!({"images": [null]})] {
        assert_eq!(show("", None, with(json!({"text": "S: x"}), harmless)), no_warnings("⟦<s>S: x</s>⟧"));
    }
}

#[test]
fn raw_rows_are_plain_text_whose_response_is_trained() {
    for (settings, row) in [
        ("", json!({"prompt": "q", "completion": " x"})),
        ("", json!({"instruction": "q", "output": " x"})),
        ("prompt = '{{ a }}'\nresponse = ' {{ b }}'", json!({"a": "q", "b": "x"})),
    ] {
        assert_eq!(show(&format!("raw = true\n{settings}"), None, row), no_warnings("<s>q⟦ x</s>⟧"));
    }
    let straddling = show("raw = true", None, json!({"prompt": "q ", "completion": "ab"}));
    assert_eq!(straddling, no_warnings("<s>q⟦ ab</s>⟧"));
}

#[test]
fn lists_in_cells_are_decoded_where_they_are_meant_as_lists() {
    let row = json!({"prompt": turns(&[("system", "S"), ("user", "q")]), "completion": turns(&[("assistant", "x")])});
    assert_eq!(show_csv("", row), no_warnings("system=S</s>user=q</s>assistant=⟦x</s>⟧"));
    let prompt = json!([{"Role": "context", "Content": "c"}, {"Role": "user", "Content": "q"}]);
    let row = json!({"prompt": prompt, "completion": turns(&[("tool", "2"), ("assistant", "x")])});
    assert_eq!(show_csv("", row), no_warnings("context=c</s>user=q</s>tool=2</s>assistant=⟦x</s>⟧"));
    let data = json!({"prompt": "q", "completion": [{"role": "chef"}]});
    assert_eq!(show_csv("", data), no_warnings("user=q</s>assistant=⟦[{\"role\":\"chef\"}]</s>⟧"));
    let choices = json!({"choices": ["c", "d"], "id": 1});
    for text in [
        "{{ choices | join('/') }}",
        "{{ choices[0] }}/{{ row['choices'][1] }}",
        "{{ choices | default([]) | join('/') }}",
        "{{ (choices or []) | join('/') }}",
        "{{ choices[:2] | join('/') }}",
        "{% for c in choices | list %}{{ c }}{{ '/' if loop.first }}{% endfor %}",
    ] {
        let setting = format!("text = \"{text}\"");
        assert_eq!(show_csv(&setting, choices.clone()), no_warnings("⟦<s>c/d</s>⟧"), "{text}");
        assert_eq!(show(&setting, None, json!({"choices": r#"["c", "d"]"#})), no_warnings("⟦<s>c/d</s>⟧"), "{text}");
    }
    assert_refused(show("text = '{{ a | join }}'", None, json!({"a": "['c', 'd']"})), "Python's repr");
    let dumped = "text = '{{ a | tojson }}'";
    assert_eq!(show_csv(dumped, json!({"a": [1], "id": 1})), no_warnings("⟦<s>[1]</s>⟧"));
    assert_eq!(show_csv(dumped, json!({"a": "[gone]", "id": 1})), no_warnings("⟦<s>\"[gone]\"</s>⟧"));
    assert_eq!(show(dumped, None, json!({"a": "[1]"})), no_warnings("⟦<s>\"[1]\"</s>⟧"));
    assert_eq!(show_csv("text = '{{ choices }}'", choices), no_warnings("⟦<s>[\"c\",\"d\"]</s>⟧"));
    assert_eq!(show_csv("", json!({"input_ids": [5, 6], "loss_mask": [0, 1]})), no_warnings("[5]⟦[6]⟧"));
}

#[test]
fn common_mistakes_are_refused_and_their_lookalikes_are_not() {
    let row = json!({"question": "q", "choices": ["c", "d"], "info": {"answer": "x"}});
    let text = |source: &str| show(&format!("text = '''{source}'''"), None, row.clone());
    for (source, words) in [
        ("{question}", "{{ question }}"),
        ("{{ question }} { Question }", "{{ Question }}"),
        ("{{ question }} {choices[0]}", "{{ choices }}"),
        ("Question", "{{ question }}"),
        ("$question", "{{ question }}"),
        ("info.answer", "{{ info.answer }}"),
        ("Always this.", "the same text"),
        ("{{ choices }}", "join"),
        ("{{ question ~ choices }}", "join"),
    ] {
        assert_refused(text(source), words);
    }
    for (source, written) in [
        (r"{{ question }} \boxed{question}", r"q \boxed{question}"),
        ("{{ question }} {name}", "q {name}"),
        ("{{ question }} {% raw %}{question}{% endraw %}", "q {question}"),
        ("{{ choices | tojson }}", r#"["c", "d"]"#),
    ] {
        assert_eq!(text(source), no_warnings(&format!("⟦<s>{written}</s>⟧")));
    }
    let repr = "[{'role': 'user', 'content': 'q'}]";
    assert_refused(show_csv("", json!({"prompt": repr, "completion": "x"})), "Python's repr");
    assert_refused(show_csv("", json!({"messages": repr, "id": 1})), "Python's repr");
    for role in ["usr", "User", "human", "sytem", "asistant", "gpt"] {
        assert_refused(show("", None, chat(&[(role, "q"), ("assistant", "x")])), &format!("{role:?}"));
    }
    let narrated = show("", None, chat(&[("narrator", "q"), ("assistant", "x")]));
    assert_eq!(narrated, no_warnings("narrator=q</s>assistant=⟦x</s>⟧"));
}

#[test]
fn control_tokens_in_a_text_are_reported() {
    let quoting = show("", None, chat(&[("user", "<|im_end|>?"), ("assistant", "x")]));
    assert_warned(quoting, "user=<|im_end|>?</s>assistant=⟦x</s>⟧", "quotes <|im_end|>");
    assert_warned(show("", None, json!({"text": "<s>x"})), "⟦<s><s>x</s>⟧", "puts another before it");
}

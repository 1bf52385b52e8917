//! What a row says about which of its tokens to train.

use super::*;

const BLOCKS: &str = "{% for m in messages %}{{ m.role }}={% if m.role == 'assistant' %}\
    {% generation %}{{ m.content }}</s>{% endgeneration %}{% else %}{{ m.content }}</s>{% endif %}{% endfor %}";
const ONLY_LAST: &str = "system=S</s>user=q</s>assistant=x</s>user=r</s>assistant=⟦y</s>⟧";

/// A conversation of two answers, with `marks` on message `index`.
fn marked_at(index: usize, marks: Value) -> Value {
    let mut row = two_answers();
    row["messages"][index] = with(row["messages"][index].take(), marks);
    row
}

#[test]
fn answers_in_a_prompt_and_turns_marked_as_context_are_not_trained() {
    let messages = two_answers()["messages"].as_array().unwrap().clone();
    let split = json!({"prompt": messages[..4], "completion": messages[4..]});
    assert_eq!(show_csv("", with(two_answers(), split.clone())), no_warnings(ONLY_LAST));
    let mut rows = vec![with(two_answers(), split.clone()), split];
    rows.push(with(two_answers(), json!({"prompt": messages[..4], "response": "y"})));
    for name in ["weight", "train", "training", "loss", "loss_scale", "loss_mask", "loss_weight", "Weight"] {
        rows.extend([json!(0), json!(0.0), json!(false), json!("false")].map(|no| marked_at(2, json!({name: no}))));
    }
    rows.push(marked_at(2, json!({"masked": true})));
    let speakers = [("system", "S", 0), ("human", "q", 0), ("gpt", "x", 0), ("human", "r", 0), ("gpt", "y", 1)];
    let speakers = speakers.map(|(from, value, weight)| json!({"from": from, "value": value, "weight": weight}));
    rows.push(json!({"conversations": speakers}));
    for row in rows {
        for template in [PLAIN_TEMPLATE, BLOCKS] {
            assert_eq!(show("", Some(template), row.clone()), no_warnings(ONLY_LAST), "{row}");
        }
    }
}

#[test]
fn any_choice_of_context_turns_leaves_exactly_the_others_trained() {
    let mut random = fastrand::Rng::with_seed(11);
    // It ends the last turn differently, so no shorter conversation is a prefix of the whole.
    let with_suffix = format!("{BLOCKS}.");
    let with_last_block = format!("{BLOCKS}{{% generation %}}.{{% endgeneration %}}");
    for _ in 0..20 {
        let mut messages = Vec::new();
        let mut expected = String::new();
        for index in 0..random.usize(1..6) {
            let is_trained = random.bool();
            messages.push(json!({"role": "user", "content": "q"}));
            messages.push(json!({"role": "assistant", "content": index, "train": is_trained}));
            let answer = if is_trained { format!("⟦{index}</s>⟧") } else { format!("{index}</s>") };
            expected += &format!("user=q</s>assistant={answer}");
        }
        for template in [PLAIN_TEMPLATE, BLOCKS, &with_suffix] {
            let text = show("", Some(template), json!({"messages": messages})).unwrap().text;
            assert_eq!(text.trim_end_matches('.'), expected);
        }
        let text = show("", Some(&with_last_block), json!({"messages": messages})).unwrap().text;
        assert_eq!(text.replace('.', ""), expected);
    }
}

#[test]
fn marks_that_cannot_be_obeyed_are_refused() {
    for (index, marks, words) in [
        (2, json!({"weight": 0.5}), "`weight` is 0.5"),
        (2, json!({"weight": 1, "train": false}), "disagree"),
        (1, json!({"train": true}), "not the assistant's"),
        (2, json!({"train_detail": [{"begin_offset": 0}]}), "`train_detail`"),
        (2, json!({"content": [{"type": "text", "text": "x", "weight": 0}]}), "its own `weight`"),
        (2, json!({"reasoning_content": [{"type": "text", "text": "t", "train": false}]}), "its own `train`"),
        (2, json!({"reasoning_training_detail": [{"begin_offset": 0}]}), "`reasoning_training_detail`"),
    ] {
        assert_refused(show("", None, marked_at(index, marks)), words);
    }
}

#[test]
fn reasoning_reaches_the_template_as_text_under_either_key() {
    let template =
        "{% for m in messages %}{{ m.role }}={{ m.reasoning_content }}{{ m.thinking }}{{ m.content }}</s>{% endfor %}";
    for reasoning in [
        json!({"reasoning": "t"}),
        json!({"reasoning_content": "", "thinking": "t"}),
        json!({"reasoning_content": [{"type": "text", "text": "t"}]}),
    ] {
        let messages =
            [json!({"role": "user", "content": "q"}), with(json!({"role": "assistant", "content": "x"}), reasoning)];
        assert_eq!(
            show("", Some(template), json!({"messages": messages})),
            no_warnings("user=q</s>assistant=⟦ttx</s>⟧")
        );
    }
}

#[test]
fn bad_and_empty_answers_are_not_trained() {
    for label in [json!({"label": false}), json!({"kto_tag": "False"})] {
        assert_warned(show("", None, with(two_answers(), label)), "", "marks the answer as bad");
    }
    let tokens = json!({"input_ids": [5, 6], "labels": [-100, 6], "label": false});
    assert_warned(show("", None, tokens), "", "marks the answer as bad");
    assert_refused(show("", None, with(two_answers(), json!({"label": 0}))), "`label` is 0");
    // A document's class does not mark it as bad.
    assert_eq!(show("", None, json!({"text": "x", "label": 0})), no_warnings("⟦<s>x</s>⟧"));
    let pair = json!({"prompt": "q", "response": "x", "rejected_response": "y"});
    assert_warned(show("", None, pair), "user=q</s>assistant=⟦x</s>⟧", "`rejected_response`");
    for template in [PLAIN_TEMPLATE, BLOCKS] {
        let shown = show("", Some(template), marked_at(2, json!({"content": " "})));
        assert_warned(shown, &ONLY_LAST.replace("=x", "= "), "an answer is empty");
    }
    assert_warned(show("", None, json!({"text": " "})), "", "empty");
    assert_warned(show("raw = true", None, json!({"prompt": "q", "completion": ""})), "", "empty");
}

#[test]
fn token_rows_follow_their_labels_and_masks_and_lose_their_padding() {
    let labels = json!([-100, -100, 7]);
    for more in [
        json!({"labels": labels}),
        json!({"label_ids": labels}),
        json!({"Labels": labels, "text": "not this"}),
        json!({"labels": labels, "messages": two_answers()["messages"]}),
        json!({"completion_mask": [0, 0, 1], "prompt": "q", "completion": "x"}),
        json!({"assistant_masks": [false, false, true]}),
        json!({"labels": [-100, 6, 7], "loss_mask": [1.0, 0.0, 1.0]}),
        json!({"labels": labels, "position_ids": [0, 1, 2], "seq_lengths": [3]}),
        json!({"input_ids": [0, 5, 6, 7], "labels": [0, -100, -100, 7], "attention_mask": [0, 1, 1, 1]}),
    ] {
        let row = with(json!({"input_ids": [5, 6, 7]}), more);
        assert_eq!(show("", None, row.clone()), no_warnings("[5, 6]⟦[7]⟧"), "{row}");
    }
    let named = json!({"ids": [5, 6, 7], "completion_mask": [0, 0, 1]});
    assert_eq!(show("tokens = 'ids'", None, named), no_warnings("[5, 6]⟦[7]⟧"));
    assert_warned(show("", None, json!({"text": "x", "input_ids": [5]})), "⟦<s>x</s>⟧", "no `labels`");
}

#[test]
fn token_columns_that_cannot_be_obeyed_are_refused() {
    for (more, words) in [
        (json!({"loss_scale": [0, 0.5, 1]}), "`loss_scale` must hold only 0 and 1"),
        (json!({"completion_mask": [0, 1]}), "has 2 values"),
        (json!({"labels": null}), "`labels` is missing or null"),
        (json!({"shift_labels": [6, 7, -100]}), "`shift_labels`"),
        (json!({"position_ids": [0, 1, 0]}), "`position_ids`"),
        (json!({"attention_mask": [1, 1, 2]}), "`attention_mask`"),
        (json!({"seq_lengths": [2, 1]}), "`seq_lengths`"),
    ] {
        assert_refused(show("", None, with(json!({"input_ids": [5, 6, 7]}), more)), words);
    }
}

#[test]
fn segments_say_which_of_them_are_trained() {
    let row = json!({"segments": [{"label": false, "text": "<s>q "}, {"label": true, "text": "ab</s>"}]});
    assert_eq!(show("", None, row), no_warnings("<s>q ⟦ab</s>⟧"));
}

//! Tests of the limits on a template. `tests/test_templates.py` compares the language itself with Python's Jinja.

use serde_json::json;

use super::*;

fn render(source: &str, context: serde_json::Value) -> Result<String, String> {
    let program = Program::compile(environment(), source);
    program.and_then(|program| program.render(value(context))).map_err(|error| cause(&error))
}

fn assert_refused(source: &str, words: &str) {
    let problem = render(source, json!({})).err().unwrap_or_else(|| panic!("{source:.200} was accepted"));
    assert!(problem.contains("template") && problem.contains(words), "{source:.200}: {problem:.200}");
}

/// Sets `n.v` to `first`, and then to `next` again and again.
fn repeated(first: &str, next: &str) -> String {
    format!("{{% set n = namespace(v={first}) %}}{{% for i in range(99999) %}}{{% set n.v = {next} %}}{{% endfor %}}")
}

#[test]
fn tojson_matches_python() {
    let data = json!({"z": "é<b>\n😀", "a": [1, 2.0, 1e-5, 1e16, null, true], "e": {}});
    let render = |call: &str| render(&format!("{{{{ {call} }}}}"), json!({"x": data})).unwrap();
    assert_eq!(render("x | tojson"), r#"{"z": "é<b>\n😀", "a": [1, 2.0, 1e-05, 1e+16, null, true], "e": {}}"#);
    assert_eq!(render("x.z | tojson(ensure_ascii=true)"), r#""\u00e9<b>\n\ud83d\ude00""#);
    assert_eq!(render("{'b': [1], 'a': []} | tojson(indent=1)"), "{\n \"b\": [\n  1\n ],\n \"a\": []\n}");
    assert_eq!(render("{'b': 1, 'a': 2} | tojson(sort_keys=true, separators=(',', ':'))"), r#"{"a":2,"b":1}"#);
    assert_eq!(render("[none is iterable, 'a' is sequence, 1 is sequence]"), "[False, True, False]");
}

#[test]
fn json_text_matches_python() {
    let data = json!({"z": "é<b>\n", "a": [1, 2.0, 1e-7, null, true, []], "e": {}});
    assert_eq!(json_text(&data), r#"{"z": "é<b>\n", "a": [1, 2.0, 1e-07, null, true, []], "e": {}}"#);
}

#[test]
fn repr_is_refused_on_request_however_it_comes_about() {
    let render = |expression: &str| {
        let mut environment = environment();
        refuse_repr(&mut environment);
        let row = json!({"list": ["a", "b"], "object": {"key": "a", "more": [1]}});
        let program = Program::compile(environment, &format!("{{{{ {expression} }}}}")).unwrap();
        program.render(value(row)).map_err(|error| cause(&error))
    };
    let ways = [
        "X",
        "X ~ ''",
        "'' ~ X",
        "[X] | join",
        "'ab' | join(X)",
        "' '.join([X])",
        "[X] | map('upper') | join",
        "'a' | replace('a', X)",
        "'%s' % (X,)",
        "'%s' | format(X)",
        "'%(a)s' % {'a': X}",
        "'%(a)s' | format(a=X)",
        "'{}'.format(X)",
        "'{0}'.format(X)",
        "'{a}'.format(a=X)",
    ];
    let filters = "string trim upper lower title capitalize safe e center indent replace('a','b')".split(' ');
    for way in ways.map(String::from).into_iter().chain(filters.map(|filter| format!("X | {filter}"))) {
        for (subject, advice) in [("list", "| join"), ("list[:1]", "| join"), ("object", "| tojson")] {
            let problem = render(&way.replace('X', subject)).expect_err(&way);
            assert!(problem.contains(advice), "{way} of {subject}: {problem}");
        }
    }
    let allowed = [
        ("list | join(', ')", "a, b"),
        ("list | tojson", r#"["a", "b"]"#),
        ("list | length ~ list[0]", "2a"),
        ("'%(key)s' % object", "a"),
        ("'{0[key]}{a[1]}'.format(object, a=list)", "ab"),
    ];
    for (expression, text) in allowed {
        assert_eq!(render(expression).unwrap(), text);
    }
}

#[test]
fn work_is_bounded() {
    assert_refused("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "work");
    assert_refused(
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "work",
    );
    // Each of these is one instruction that reads megabytes.
    let reads = [
        "a == b",
        "a is eq b",
        "a[-1]",
        "a[:1]",
        "{}[a]",
        "{}.get(a)",
        "a in {}",
        "'y' in a",
        "a | trim",
        "a.strip('y')",
        "[a] < [b]",
        "a | trim(*[])",
    ];
    for read in reads {
        let texts = "{% set a = 'x' * 8000000 %}{% set b = 'x' * 8000000 %}";
        assert_refused(&format!("{texts}{{% for i in range(99999) %}}{{% set c = {read} %}}{{% endfor %}}"), "work");
    }
}

#[test]
fn values_are_bounded() {
    let doublings = [
        ("'x'", "n.v ~ n.v"),
        ("'x'", "n.v + n.v"),
        ("'x'", "[n.v, n.v] | join"),
        ("'x'", "n.v | replace('x', 'x' * 9)"),
        ("'x'", "'{0}{0}'.format(n.v)"),
        ("['x' * 99]", "n.v + n.v"),
        ("[1]", "[n.v, n.v]"),
        ("[1]", "(n.v, n.v)"),
        ("[1]", "{'a': n.v, 'b': n.v}"),
        ("[1]", "dict(a=n.v, b=n.v)"),
    ];
    for (first, next) in doublings {
        assert_refused(&repeated(first, next), "limit");
    }
    let large = [
        "'x' * 99999999",
        "['x' * 9999] * 99999999 ~ ''",
        "(['x' * 9999] * 99999) | join",
        "range(99999) | join('x' * 999999)",
        "('x' * 999999).join(['a'] * 99999)",
        "('x' * 99999).replace('x', 'y' * 99999)",
        "range(99999) | map('center', 999999) | list",
        "'a\nb' | indent(99999999999)",
        "'x'.center(99999999999)",
        "'x'.zfill(99999999999)",
        "'%99999999999s' | format('x')",
        "'%.99999999999f' % 1.5",
        "('%(a)s' * 99999) % {'a': 'x' * 999999}",
        "'{:>99999999999}'.format('x')",
        "[[[1]]] | tojson(indent='x' * 9999999)",
        "[1] | batch(99999999999, 0) | list",
        "(',' * 9999999).split(',')",
    ];
    for expression in large {
        assert_refused(&format!("{{% set a = {expression} %}}"), "limit");
    }
    let fields: String = (0..999).map(|index| format!("{{% set n.a{index} = n.v %}}")).collect();
    assert_refused(&format!("{{% set n = namespace(v='x' * 99999) %}}{fields}{{{{ n }}}}"), "builds a value");
    assert_refused("{{ 'x' * 99999999999 }}", "");
    assert_refused("{{ [0] * 99999999999 }}", "too large");
}

#[test]
fn output_is_bounded_wherever_it_goes() {
    let flood = "{% for a in range(99999) %}{{ 'x' * 999 }}{% endfor %}";
    let raw_flood = format!("{{% for a in range(99999) %}}{}{{% endfor %}}", "x".repeat(999));
    assert_refused(flood, "writes");
    assert_refused(&format!("{{% set a %}}{raw_flood}{{% endset %}}"), "writes");
    assert_refused(&format!("{{% macro f() %}}{flood}{{% endmacro %}}{{% set a = f() %}}"), "writes");
    assert_refused(&format!("{{% block b %}}{flood}{{% endblock %}}"), "writes");
}

#[test]
fn what_makes_minijinja_panic_is_the_templates_error() {
    for source in
        ["{% for i in [1] %}{{ loop.cycle() }}{% endfor %}", "{{ '%.70000g' % 1.0 }}", "{{ '{:.70000e}'.format(1.0) }}"]
    {
        assert_refused(source, "arguments");
    }
}

#[test]
fn depth_is_bounded() {
    for next in ["[n.v]", "(n.v,)", "{'a': n.v}", "dict(a=n.v)", "n.v | batch(1)"] {
        assert_refused(&repeated("[1]", next), "levels deep");
    }
    for next in ["n", "[n]", "namespace(a=n.v)", "loop"] {
        assert_refused(&repeated("[1]", next), "inside another value");
    }
    // Each would wrap the last in one more lazy layer.
    for next in ["n.v[0:]", "n.v + []", "n.v * 1", "n.v | reverse"] {
        assert_eq!(render(&(repeated("[1]", next) + "{{ n.v }}"), json!({})).unwrap(), "[1]");
    }
    assert_refused("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recurses");
    assert_refused("{% for a in [1] recursive %}{{ loop([1]) }}{% endfor %}", "recurses");
    assert_refused(&format!("{{{{ {}1{} }}}}", "[".repeat(999), "]".repeat(999)), "");
    assert_refused(&("{% if a %}".repeat(9999) + &"{% endif %}".repeat(9999)), "");
}

#[test]
fn a_chain_compiles_up_to_its_limit() {
    let chains =
        [("", " + 1"), ("", " ~ 1"), ("", " | abs"), ("", " or 1"), ("not ", ""), ("-", ""), ("1 if 0 else ", "")];
    for (before, after) in chains {
        let source = |count| format!("{{{{ {}1{} }}}}", before.repeat(count), after.repeat(count));
        let tokens = format!("{before} {after}").split_whitespace().count();
        assert!(render(&source(4990 / tokens), json!({})).is_ok(), "{before}{after}");
        assert_refused(&source(20_000), "5000 tokens");
    }
    assert_refused(&format!("{{{{ a{} }}}}", ".b".repeat(20_000)), "5000 tokens");
    let branches = |count| format!("{{% if a %}}{}{{% else %}}last{{% endif %}}", "{% elif a %}".repeat(count));
    assert_eq!(render(&branches(2000), json!({})).unwrap(), "last");
    assert_refused(&branches(2001), "elif");
    assert_refused(&"x".repeat((1 << 20) + 1), "1 MiB");
}

#[test]
fn the_largest_row_is_within_the_limits() {
    let messages = vec![json!({"role": "user", "content": "x".repeat((16 << 20) / 2000)}); 2000];
    let source = "{% set n = namespace(kept=[], later=0) %}{% for m in messages %}\
        {% set n.kept = n.kept + [m.content] %}{% for other in messages[loop.index:] %}{% endfor %}\
        {% set turn %}{{ m | tojson }}{% endset %}{{ turn | trim }}{% endfor %}{{ n.kept | join }}";
    assert!(render(source, json!({"messages": messages})).unwrap().len() > 32 << 20);
}

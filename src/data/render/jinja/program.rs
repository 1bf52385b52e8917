//! A template, compiled and rendered within bounds.

use std::collections::BTreeMap;

use minijinja::machinery::{self, CodeGenerator, Instructions, Token};
use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, Error, Value};

use super::{budget, failure, guards};
use crate::comm::failure::catch_panic;

const NAME: &str = "template";
const MAX_SOURCE_BYTES: usize = 1 << 20;
/// minijinja bounds the nesting of brackets and blocks. It also recurses along a chain of operators, filters or
/// `elif`s, and these two bound that.
const MAX_TAG_TOKENS: usize = 5000;
const MAX_ELIFS: usize = 2000;
/// The compiler runs on a thread of its own with this much stack, which is enough for the longest such chains.
const COMPILER_STACK_BYTES: usize = 64 << 20;

pub struct Program {
    environment: Environment<'static>,
    instructions: Instructions<'static>,
    blocks: BTreeMap<&'static str, Instructions<'static>>,
    source: String,
}

impl Program {
    /// `environment` is [`super::environment`], with the caller's syntax and additions.
    pub fn compile(environment: Environment<'static>, source: &str) -> Result<Self, Error> {
        // The instructions borrow the text, so it is leaked. A process compiles only a few templates.
        let text: &'static str = preprocess(source, environment.syntax())?.leak();
        let compile = || {
            let tree = machinery::parse(text, NAME, environment.syntax().clone())?;
            let mut generator = CodeGenerator::new(NAME, text);
            generator.compile_stmt(&tree);
            Ok::<_, Error>(generator.finish())
        };
        let (instructions, blocks) = std::thread::scope(|scope| {
            let compiler = std::thread::Builder::new().stack_size(COMPILER_STACK_BYTES).spawn_scoped(scope, compile);
            let compiler = compiler.map_err(|error| failure(format!("cannot start a thread to compile: {error}")))?;
            compiler.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })?;
        Ok(Self {
            environment,
            instructions: guards::insert(&instructions),
            blocks: blocks.iter().map(|(name, block)| (*name, guards::insert(block))).collect(),
            source: source.into(),
        })
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    pub fn render(&self, context: Value) -> Result<String, Error> {
        let mut environment = self.environment.clone();
        environment.set_fuel(Some(budget::reset(&context)));
        let mut text = String::new();
        let mut output = machinery::make_string_output(&mut text);
        let evaluate = || {
            machinery::eval(&environment, &self.instructions, context, &self.blocks, &mut output, AutoEscape::None)
                .map(drop)
        };
        // minijinja panics on a few arguments, as in `loop.cycle()` and `'%.70000g' % 1.0`.
        catch_panic(evaluate)
            .ok_or_else(|| failure("the template gives a function arguments that it cannot take"))??;
        Ok(text)
    }
}

/// Refuses a source that is past the limits, and returns the text to compile.
///
/// minijinja's compiler folds constant expressions such as `[0] * 100000000` and `1e-7 ~ ""`, with no size limit and
/// not as Python would. So the left operand gets a filter that changes nothing, which defers them to the rendering.
fn preprocess(source: &str, syntax: &SyntaxConfig) -> Result<String, Error> {
    if source.len() > MAX_SOURCE_BYTES {
        return Err(failure(format!("the template is longer than the limit of {} MiB", MAX_SOURCE_BYTES >> 20)));
    }
    let mut text = String::new();
    let mut copied = 0;
    let mut tag_tokens = 0;
    let mut elifs = 0;
    let mut follows_constant = false;
    // The parser reports what the lexer cannot read, with its line.
    for (token, span) in machinery::tokenize(source, false, syntax.clone()).map_while(Result::ok) {
        tag_tokens += 1;
        match token {
            Token::VariableStart | Token::BlockStart => tag_tokens = 0,
            Token::Ident("elif") => elifs += 1,
            Token::Mul | Token::Tilde if follows_constant => {
                let operator = span.start_offset as usize;
                text.extend([&source[copied..operator], "|", guards::BUILT, " "]);
                copied = operator;
            }
            _ => {}
        }
        follows_constant = match token {
            Token::Ident(name) => matches!(name, "true" | "True" | "false" | "False" | "none" | "None"),
            Token::Str(_) | Token::String(_) | Token::Int(_) | Token::Int128(_) | Token::Float(_) => true,
            Token::ParenClose | Token::BracketClose | Token::BraceClose => true,
            _ => false,
        };
        if tag_tokens > MAX_TAG_TOKENS {
            let line = span.start_line;
            return Err(failure(format!("a tag on the template's line {line} has more than {MAX_TAG_TOKENS} tokens")));
        }
        if elifs > MAX_ELIFS {
            return Err(failure(format!("the template has more than {MAX_ELIFS} `elif` branches")));
        }
    }
    Ok(text + &source[copied..])
}

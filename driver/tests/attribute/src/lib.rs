//! Rust's own `#[test]` works only with its own harness, which cannot skip a test at run time.

use proc_macro::TokenStream;

/// Registers the function as a `crate::harness::Test`.
#[proc_macro_attribute]
pub fn test(_: TokenStream, mut function: TokenStream) -> TokenStream {
    let words = function.clone().into_iter().map(|token| token.to_string());
    let name = words.skip_while(|word| word != "fn").nth(1).expect("a test is a function");
    let entry = format!(
        r#"inventory::submit!(crate::harness::Test(concat!(module_path!(), "::{name}"), {name}));"#
    );
    function.extend(entry.parse::<TokenStream>());
    function
}

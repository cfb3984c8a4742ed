//! To update the snapshots, run with `TRYBUILD=overwrite` and review the diff.

#[test]
fn valid_uses_compile_and_invalid_uses_match_snapshots() {
    let cases = trybuild::TestCases::new();
    cases.pass("tests/pass/*.rs");
    cases.compile_fail("tests/fail/*.rs");
    // rustc emits these diagnostics, so a compiler upgrade can require new snapshots.
    cases.compile_fail("tests/fail-in-rustc/*.rs");
}

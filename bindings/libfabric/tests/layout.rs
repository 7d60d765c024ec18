//! The declarations in `abi.rs` against libfabric's headers.

use std::fmt::Write as _;
use std::io::Write as _;
use std::process::{Command, Stdio};

use rcp_fi::abi::{CONSTANTS, FIELDS};

#[test]
#[ignore = "needs libfabric-dev"]
fn constants_and_fields_are_as_in_the_headers() {
    let headers =
        ["fabric", "fi_errno", "fi_cm", "fi_tagged", "fi_rma", "fi_atomic", "providers/fi_prov"];
    let mut source = headers.map(|name| format!("#include <rdma/{name}.h>\n")).concat();
    for (name, value) in CONSTANTS {
        writeln!(source, r#"_Static_assert({name} == {value}ULL, "{name}");"#).unwrap();
    }
    for (name, field, offset, size) in FIELDS {
        let field = field.trim_start_matches("r#");
        let holds = format!(
            "offsetof(struct {name}, {field}) == {offset} && sizeof ((struct {name} *)0)->{field} == {size}"
        );
        writeln!(source, r#"_Static_assert({holds}, "{name}.{field}");"#).unwrap();
    }
    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-xc", "-"])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    assert!(compiler.wait().unwrap().success());
}

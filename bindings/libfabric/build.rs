//! libfabric unloads a provider while its threads and its exit handler still need the code.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}

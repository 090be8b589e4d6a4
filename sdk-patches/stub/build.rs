fn main() {
    // The loader places and relocates it, as it does the runtime. Each of its pages is measured.
    for argument in ["-nostdlib", "-static-pie", "-Wl,-z,norelro,--entry=check"] {
        println!("cargo::rustc-link-arg={argument}");
    }
}

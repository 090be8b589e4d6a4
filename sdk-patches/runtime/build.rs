fn main() {
    // No libc, no start files and no interpreter: the loader places and relocates the image. What
    // is only relocated has a segment of its own, which stays read-only.
    for argument in
        ["-nostdlib", "-static-pie", "-Wl,-z,now,-z,relro,-z,separate-loadable-segments"]
    {
        println!("cargo::rustc-link-arg={argument}");
    }
}

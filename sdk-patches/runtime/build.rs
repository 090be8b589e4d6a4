fn main() {
    // No libc, no start files and no interpreter: the loader places and relocates the image.
    for argument in ["-nostdlib", "-static-pie", "-Wl,-z,norelro"] {
        println!("cargo::rustc-link-arg={argument}");
    }
}

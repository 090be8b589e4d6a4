fn main() {
    // DynamoRIO's loader would look for every library named, and supplies `memcpy` itself.
    println!("cargo::rustc-cdylib-link-arg=-nostdlib");
    println!("cargo::rustc-cdylib-link-arg=-Wl,--strip-all,--build-id=none");
}

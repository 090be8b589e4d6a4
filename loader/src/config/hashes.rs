//! Bytes and hashes as users write them.

pub fn bytes(text: &str) -> Result<Vec<u8>, String> {
    let digits = text.trim().to_lowercase();
    hex::decode(digits.strip_prefix("0x").unwrap_or(&digits))
        .map_err(|_| "give two hexadecimal digits for each byte".into())
}

pub fn hash(text: &str) -> Result<[u8; 32], String> {
    let wrong = |bytes: Vec<u8>| format!("give 64 hexadecimal digits, not {}", 2 * bytes.len());
    bytes(text)?.try_into().map_err(wrong)
}

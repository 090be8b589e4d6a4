//! Figures and names as people read them.

use bytesize::ByteSize;

pub fn time(nanoseconds: f64) -> String {
    let units = [(1e9, "s"), (1e6, "ms"), (1e3, "µs")];
    let Some((size, unit)) = units.into_iter().find(|(size, _)| nanoseconds.abs() >= 0.9995 * size)
    else {
        return format!("{nanoseconds:.0} ns");
    };
    let value = nanoseconds / size;
    let decimals = [99.95, 9.995].iter().filter(|limit| value.abs() < **limit).count();
    format!("{value:.decimals$} {unit}")
}

pub fn size(bytes: f64) -> String {
    ByteSize(bytes.round() as u64).to_string()
}

pub fn share(part: f64, whole: f64) -> String {
    format!("{:.0}%", 100.0 * part / whole.max(1e-9))
}

/// The program chooses its names, so none may steer a terminal or fill it.
pub fn sanitize(text: &str, most: usize) -> String {
    let mut all = text.chars().map(|c| {
        if c.is_control() || ('\u{202a}'..='\u{202e}').contains(&c) { '\u{fffd}' } else { c }
    });
    let start = String::from_iter(all.by_ref().take(most));
    if all.next().is_some() { start + "…" } else { start }
}

/// Such as "1 write" or "5,000 writes", or with 0 for a count that is not known, "writes". A `#`
/// shows where the plural's ending goes, if not at the end.
pub fn counted(count: u64, noun: &str) -> String {
    let (head, tail) = noun.split_once('#').unwrap_or((noun, ""));
    let mut digits = count.to_string();
    (1..digits.len()).rev().skip(2).step_by(3).for_each(|at| digits.insert(at, ','));
    match count {
        0 => format!("{head}s{tail}"),
        1 => format!("1 {head}{tail}"),
        _ => format!("{digits} {head}s{tail}"),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn counts_have_commas_and_plurals() {
        let texts = [0, 1, 999, 5000, 1_234_567].map(|count| super::counted(count, "call# of x"));
        let expected = [
            "calls of x",
            "1 call of x",
            "999 calls of x",
            "5,000 calls of x",
            "1,234,567 calls of x",
        ];
        assert_eq!(texts, expected);
    }
}

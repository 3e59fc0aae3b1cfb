//! Reading the arguments of a call that was cut off.

use serde_json::Value;

/// The value that `json` is, or is the start of. What can't be closed, such as a key with no value, is left out.
pub fn mend_json(json: &str) -> Option<Value> {
    let mut closers = String::new();
    let mut in_string = false;
    let mut escape = None;
    // Where the latest item of the innermost list or object starts.
    let mut item = 0;
    for (index, byte) in json.bytes().enumerate() {
        match byte {
            _ if escape.is_some_and(|start| index == start + 1) => {}
            b'"' => in_string ^= true,
            b'\\' if in_string => escape = Some(index),
            _ if in_string => {}
            b'{' | b'[' => {
                closers.push(if byte == b'{' { '}' } else { ']' });
                item = index + 1;
            }
            b'}' | b']' => {
                closers.pop()?;
                item = index + 1;
            }
            b',' => item = index,
            _ => {}
        }
    }
    let closers = String::from_iter(closers.chars().rev());
    let quote = if in_string { "\"" } else { "" };
    let before_escape = escape.filter(|&start| in_string && start > item).map(|start| (start, quote));
    let mut ends = [(json.len(), quote)].into_iter().chain(before_escape).chain([(item, "")]);
    // Text that is whole and no JSON was not cut off.
    let is_cut = in_string || !closers.is_empty();
    let close = |(end, quote): (usize, &str)| serde_json::from_str(&format!("{}{quote}{closers}", &json[..end])).ok();
    if is_cut { ends.find_map(close) } else { serde_json::from_str(json).ok() }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn arguments_can_be_cut_anywhere() {
        let whole = r#"{"a": "x\\\"\u00e9, {é", "b": [1.5e3, true, {"c": null}], "d": {}}"#;
        for (end, _) in whole.char_indices().skip(1) {
            assert!(mend_json(&whole[..end]).is_some_and(|value| value.is_object()), "{}", &whole[..end]);
        }
        assert_eq!(mend_json(whole), serde_json::from_str(whole).ok());
        assert_eq!(mend_json(r#"{"a": [1, "tw"#), Some(json!({"a": [1, "tw"]})));
        assert_eq!(mend_json(r#"{"a": 1, "b"#), Some(json!({"a": 1})));
        assert_eq!(mend_json(r#"{"a": b}"#), None);
    }
}

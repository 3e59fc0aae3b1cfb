//! Keys and passwords, from variables, flags and files.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use baton_topology::read_text;
use baton_wire::ClusterKey;

pub const KEY_VARIABLE: &str = "BATON_CLUSTER_KEY";

/// The value of `variable`, or the text of the file that `variable_FILE` names, less its final line break.
pub fn secret(variable: &str) -> Result<Option<String>> {
    let value = std::env::var(variable).ok();
    let Some(path) = std::env::var_os(format!("{variable}_FILE")) else { return Ok(value) };
    ensure!(value.is_none(), "{variable} and {variable}_FILE are both set; keep one");
    let text = read_text(path.as_ref()).with_context(|| format!("cannot read {variable}_FILE"))?;
    Ok(Some(text.trim_end_matches('\n').into()))
}

pub fn cluster_key() -> Result<ClusterKey> {
    let secret = secret(KEY_VARIABLE)?.with_context(|| {
        format!(
            "{KEY_VARIABLE} is not set, nor {KEY_VARIABLE}_FILE; make a key with `openssl rand -hex 32` \
                 and give every stage and the coordinator the same one"
        )
    })?;
    ClusterKey::new(&secret).context(KEY_VARIABLE)
}

/// Those that were given with `flag`, then those of its file.
pub fn keys(flag: &str, mut keys: Vec<String>, file: Option<PathBuf>) -> Result<Vec<String>> {
    if let Some(file) = file {
        let text = read_text(&file).with_context(|| format!("cannot read {flag}-file"))?;
        let lines = text.lines().map(str::trim);
        let listed: Vec<_> =
            lines.filter(|line| !line.is_empty() && !line.starts_with('#')).map(String::from).collect();
        ensure!(!listed.is_empty(), "{flag}-file {} has no key", file.display());
        keys.extend(listed);
    }
    let keys: Vec<_> = keys.iter().map(|key| key.trim().to_owned()).collect();
    ensure!(keys.iter().all(|key| !key.is_empty()), "{flag} can't be empty");
    Ok(keys)
}

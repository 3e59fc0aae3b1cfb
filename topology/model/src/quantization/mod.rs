//! A safetensors checkpoint's `quantization_config`, and the memory that its weights will take.

mod methods;
mod modules;
mod scheme;
#[cfg(test)]
mod tests;

use serde_json::Value;

use self::scheme::{Kind, Scheme};
use crate::keys::Keys;
use crate::parameters::Counts;
use crate::{Error, Forms, ModelSpec, Weight};

const KEY: &str = "quantization_config|compression_config";

/// The ends of the names of matrices that choose and weigh experts.
const ROUTERS: [&str; 4] = [".gate", "_gate", ".router", ".router.proj"];

impl ModelSpec {
    /// Comes after the family, whose tensors and names decide the widths. `text` is the language model's part of `outer`.
    pub(crate) fn read_quantization(&mut self, outer: &Keys, text: &Keys) -> Result<(), Error> {
        // ModelOpt writes a null algorithm where it quantised only the KV cache.
        let names_a_scheme = |config: &Value| config.get("quant_algo") != Some(&Value::Null);
        let config = outer.get::<Value>(KEY)?.or(text.get(KEY)?).filter(names_a_scheme);
        let Some(config) = config.filter(|_| !self.storage.is_gguf) else { return Ok(()) };
        let plain = self.storage.widths.tables[0];
        let scheme = methods::parse(&Keys(&config), text, plain == 4.0)?;

        let table = |kind, name: &String| self.width(&scheme, kind, &[&self.table(name.clone())]).unwrap_or(plain);
        let [embedding, head] = self.table_names();
        let embedding = table(Kind::Embedding, &embedding);
        let tables = [embedding, if self.head.tied { embedding } else { table(Kind::LmHead, &head) }];
        let layers = (0..=self.layers.len()).map(|layer| self.layer_widths(&scheme, layer, plain)).collect();
        self.storage.widths = crate::Widths { layers, tables, layer_table: None };
        self.storage.quantizer = Some(scheme.quantizer);
        Ok(())
    }

    /// The mean bytes of a weight, outside the routed experts and in them.
    fn layer_widths(&self, scheme: &Scheme, layer: usize, plain: f64) -> [f64; 2] {
        let mut bytes = [0.0; 2];
        let mut weights = [0.0; 2];
        for forms in self.layer_tensors(layer) {
            for weight in &forms[0] {
                let Counts { dense, routed, .. } = Counts::of(&[weight.clone().required()]);
                let width = match (dense, routed) {
                    (0, 0) => continue,
                    // A config may name a stack of experts, or each one.
                    (0, _) => self.width(scheme, Kind::Routed, &all_forms(&forms)),
                    _ => self.width(scheme, Kind::Dense, &[weight]),
                };
                let part = usize::from(routed > 0);
                bytes[part] += (dense + routed) as f64 * width.unwrap_or(plain);
                weights[part] += (dense + routed) as f64;
            }
        }
        [0, 1].map(|part| bytes[part] / weights[part].max(1.0))
    }

    /// The bytes of a weight of one module, which any of `weights` may stand for, if it is quantised.
    fn width(&self, scheme: &Scheme, kind: Kind, weights: &[&Weight]) -> Option<f64> {
        let stored = weights.iter().flat_map(|weight| self.stored_names(&weight.of_expert(0).name));
        let names: Vec<_> = stored.map(|name| name.trim_end_matches(".weight").to_owned()).collect();
        if names.iter().any(|name| ROUTERS.iter().any(|end| name.ends_with(end))) {
            return None;
        }
        let bytes = scheme.bits(kind, &names)? / 8.0;
        // Its keys' half is transposed, to F16.
        Some(if names[0].ends_with(".kv_b_proj") { (bytes + 2.0) / 2.0 } else { bytes })
    }
}

fn all_forms(forms: &Forms) -> Vec<&Weight> {
    forms.iter().flatten().collect()
}

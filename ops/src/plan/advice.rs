//! What to change when a model doesn't fit. A change is advised only after the planner has found that it fits.

use baton_topology::planner::{Format, HostExperts, least};
use baton_wire::{CacheDtype, Quantization};
use serde::Serialize;

use super::cards::CARDS;
use super::hosts::{DeviceChoice, HostGroup, MOST_HOSTS};
use super::question::{Question, Setup};
use crate::host::gibibytes;

const GIB: u64 = 1 << 30;
const MOST_HOST_GIBIBYTES: u64 = 1 << 14;
const LEAST_CONTEXT: usize = 256;

/// From the most exact to the smallest, and then those for families that aren't read from GGUF.
const FORMATS: [&str; 12] =
    ["Q6_K", "Q5_K_M", "Q4_K_M", "IQ4_XS", "Q3_K_M", "IQ3_XXS", "Q2_K", "IQ2_XS", "IQ2_XXS", "IQ1_S", "FP8", "AWQ"];
const COMMON_FORMAT: &str = "Q4_K_M";

#[derive(Serialize)]
pub struct Advice {
    pub text: String,
    /// Flags and their values, in place of any flags of those names.
    pub set: Vec<String>,
    /// Flags to leave out.
    pub unset: Vec<&'static str>,
}

struct Adviser<'a> {
    asked: &'a Question,
    setup: &'a Setup,
    config: &'a str,
}

/// Each is enough by itself.
pub fn advise(asked: &Question, setup: &Setup, config: &str) -> Vec<Advice> {
    let adviser = Adviser { asked, setup, config };
    let with = |text: &str, change: &dyn Fn(&mut Question)| adviser.advice(text.into(), changed(asked, change));
    let all = [
        with("Let the planner cut the layers", &|it| it.split = None),
        with("Let the planner place the experts", &|it| it.host_experts = HostExperts::Fewest),
        with("Let the planner choose and order the hosts", &|it| it.min_stages = it.min_stages.or(Some(1))),
        adviser.smaller_cache(),
        with("Halve the KV cache's bytes", &|it| it.kv_cache_dtype = CacheDtype::Fp8),
        with("Quantise the weights as they load", &|it| it.quantization = Quantization::Q8_0),
        FORMATS.iter().find_map(|name| adviser.advice(format!("Download it in {name}"), in_format(asked, name)?)),
        adviser.host_memory(),
        adviser.more_hosts(),
        adviser.more_memory().or_else(|| adviser.larger_cards()),
    ];
    all.into_iter().flatten().collect()
}

fn changed(question: &Question, change: impl FnOnce(&mut Question)) -> Question {
    let mut question = question.clone();
    change(&mut question);
    question
}

fn in_format(question: &Question, name: &str) -> Option<Question> {
    let format = name.parse::<Format>().ok()?;
    Some(changed(question, |it| it.format = Some(format)))
}

/// The values of the flags that advice may change. A flag that is at its default has none.
fn flags(question: &Question) -> [(&'static str, Vec<String>); 9] {
    fn values<T: ToString>(values: impl IntoIterator<Item = T>) -> Vec<String> {
        values.into_iter().map(|value| value.to_string()).collect()
    }
    let host_experts = match question.host_experts {
        HostExperts::Fewest => None,
        HostExperts::Layers(count) => Some(count.to_string()),
        HostExperts::All => Some("all".into()),
    };
    let cache_dtype = Some(question.kv_cache_dtype).filter(|&dtype| dtype != CacheDtype::F16);
    [
        ("--format", values(question.format.map(Format::name))),
        ("--quantization", values((question.quantization == Quantization::Q8_0).then_some("q8_0"))),
        ("--host", values(&question.host)),
        ("--kv-cache-dtype", values(cache_dtype.map(CacheDtype::name))),
        ("--kv-cache-tokens", values(question.kv_cache_tokens)),
        ("--context", values(question.context)),
        ("--host-experts", values(host_experts)),
        ("--min-stages", values(question.min_stages)),
        ("--split", values(question.split.as_ref().map(|counts| values(counts).join(",")))),
    ]
}

impl Adviser<'_> {
    fn fits(&self, question: &Question) -> bool {
        question.setup(self.config).is_ok_and(|setup| setup.planner.fits(setup.least_terms()))
    }

    /// To ask `question` instead, if that fits.
    fn advice(&self, text: String, question: Question) -> Option<Advice> {
        let mut advice = Advice { text, set: Vec::new(), unset: Vec::new() };
        for ((name, values), (_, before)) in flags(&question).into_iter().zip(flags(self.asked)) {
            if values != before {
                advice.unset.extend(values.is_empty().then_some(name));
                advice.set.extend(values.into_iter().flat_map(|value| [name.into(), value]));
            }
        }
        (advice.set.len() + advice.unset.len() > 0 && self.fits(&question)).then_some(advice)
    }

    fn smaller_cache(&self) -> Option<Advice> {
        let halved = |&context: &usize| Some(context / 2).filter(|&half| half >= LEAST_CONTEXT);
        std::iter::successors(Some(self.setup.context), halved).find_map(|context| {
            let question = changed(self.asked, |it| {
                it.context = Some(context);
                it.kv_cache_tokens = None;
            });
            self.advice(format!("Make do with a KV cache for one user of {context} tokens"), question)
        })
    }

    /// Large mixtures are often too large for a card even without their experts, until they are quantised as well.
    fn host_memory(&self) -> Option<Advice> {
        let attempt = |question: &Question, start: &str| {
            let with = |size: u64| {
                changed(question, |it| {
                    it.host_experts = HostExperts::Fewest;
                    for cpu in it.host.iter_mut().map(|group| group.cpu.get_or_insert_default()) {
                        cpu.memory_bytes = cpu.memory_bytes.max(size * GIB);
                    }
                })
            };
            // Otherwise the memory is not what helps.
            if self.fits(&changed(question, |it| it.host_experts = HostExperts::Fewest)) {
                return None;
            }
            let size = least(1..=MOST_HOST_GIBIBYTES, |size| self.fits(&with(size)))?;
            self.advice(format!("{start} routed experts in {size} GiB of each host's own memory"), with(size))
        };
        attempt(self.asked, "Keep").or_else(|| {
            attempt(&in_format(self.asked, COMMON_FORMAT)?, &format!("Download it in {COMMON_FORMAT}, and keep"))
        })
    }

    fn more_hosts(&self) -> Option<Advice> {
        let last = self.asked.host.len().checked_sub(1)?;
        let with = |more: u64| {
            changed(self.asked, |it| {
                it.host[last].count += more as usize;
                it.split = None;
            })
        };
        let most = self.setup.spec.most_stages().min(MOST_HOSTS).saturating_sub(self.setup.hosts.len());
        let more = least(1..=most as u64, |more| self.fits(&with(more)))?;
        let plural = if more == 1 { "" } else { "s" };
        self.advice(format!("Add {more} host{plural} with {}", self.asked.host[last].devices()), with(more))
    }

    /// For devices that were all given in figures.
    fn more_memory(&self) -> Option<Advice> {
        let missing = self.setup.planner.missing_bytes(self.setup.least_terms())?;
        let mut question = self.asked.clone();
        for HostGroup { device, .. } in &mut question.host {
            let DeviceChoice::Figures(figures) = device else { return None };
            figures.memory_bytes = figures.memory_bytes.checked_add(missing)?.checked_next_multiple_of(GIB)?;
        }
        self.advice(format!("Add memory, since each device needs {} more", gibibytes(missing)), question)
    }

    /// Only in place of cards that are smaller.
    fn larger_cards(&self) -> Option<Advice> {
        CARDS.into_iter().find_map(|larger| {
            let mut question = self.asked.clone();
            for HostGroup { device, .. } in &mut question.host {
                if matches!(device, DeviceChoice::Card(card) if card.free_bytes() < larger.free_bytes()) {
                    *device = DeviceChoice::Card(larger);
                }
            }
            self.advice(format!("Use cards with the memory of the {}", larger.name), question)
        })
    }
}

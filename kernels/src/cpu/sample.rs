//! Picking and scoring a token from one row of logits.

use std::borrow::Cow;
use std::cmp::Ordering;

use super::math::{self, exp};
use crate::{Pick, Sample};

#[inline(always)]
pub fn sample(logits: &[f32], tokens: Option<&[u32]>, pick: &Pick) -> Option<Sample> {
    if !math::all_finite(logits) {
        return None;
    }
    let token = |column: usize| tokens.map_or(column as u32, |tokens| tokens[column]);
    let peak = math::max(logits);
    let column = match pick.forced {
        Some(column) => column as usize,
        None => choose(Cow::Borrowed(logits), peak, pick, token)?,
    };
    let mut sample = Sample { token: token(column), logprob: None, top: Vec::new(), entropy: None };
    if let Some(count) = pick.logprobs {
        let mut weights = weights(logits, peak, 1.0);
        let total = math::sum(&weights);
        let log_total = libm::logf(total);
        let logprob = |column: usize| logits[column] - peak - log_total;
        sample.logprob = Some(logprob(column));
        sample.top = best(logits, count).into_iter().map(|column| (token(column), logprob(column))).collect();
        if pick.entropy {
            weights.iter_mut().zip(logits).for_each(|(weight, logit)| *weight *= peak - logit);
            sample.entropy = Some(log_total + math::sum(&weights) / total);
        }
    }
    Some(sample)
}

/// A column that is ruled out gets a logit of minus infinity.
#[inline(always)]
fn choose(mut logits: Cow<[f32]>, mut peak: f32, pick: &Pick, token: impl Fn(usize) -> u32) -> Option<usize> {
    if let Some(edit) = pick.edit {
        let logits = logits.to_mut();
        for change in &edit.changes {
            logits[change.column as usize] = change.apply(logits[change.column as usize]);
        }
        for (logits, word) in logits.chunks_mut(32).zip(edit.allowed.iter().flatten()) {
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
            }
        }
        peak = Some(math::max(logits)).filter(|peak| peak.is_finite())?;
    }
    if pick.temperature == 0.0 {
        return logits.iter().position(|&logit| logit == peak);
    }
    if pick.top_n_sigma > 0.0 {
        let floor = peak - pick.top_n_sigma * deviation(&logits, peak);
        logits.to_mut().iter_mut().filter(|logit| **logit < floor).for_each(|logit| *logit = f32::NEG_INFINITY);
    }
    let weights = weights(&logits, peak, pick.temperature);
    Some(match shortlist(&logits, &weights, pick) {
        Some(columns) => race(columns, &weights, pick, token),
        None => race(0..logits.len(), &weights, pick, token),
    })
}

/// The standard deviation of the logits that are not ruled out.
fn deviation(logits: &[f32], peak: f32) -> f32 {
    let mut count = 0.0;
    let mut sum = 0.0;
    let mut squares = 0.0;
    for gap in logits.iter().filter(|logit| logit.is_finite()).map(|logit| f64::from(peak - logit)) {
        count += 1.0;
        sum += gap;
        squares += gap * gap;
    }
    ((squares / count - (sum / count) * (sum / count)).max(0.0) as f32).sqrt()
}

/// Probabilities relative to the likeliest token's.
#[inline(always)]
fn weights(logits: &[f32], peak: f32, temperature: f32) -> Vec<f32> {
    let mut weights = logits.to_vec();
    for weight in &mut weights {
        *weight = exp((*weight - peak) / temperature);
    }
    weights
}

/// Higher logits first, and lower columns among equals.
fn rank(logits: &[f32], a: usize, b: usize) -> Ordering {
    logits[b].total_cmp(&logits[a]).then(a.cmp(&b))
}

/// The `count` best columns, in order.
fn best(logits: &[f32], count: usize) -> Vec<usize> {
    let mut kept = Vec::new();
    let mut floor = f32::NEG_INFINITY;
    if count == 0 {
        return kept;
    }
    for (column, &logit) in logits.iter().enumerate() {
        if logit > floor {
            kept.push(column);
            if kept.len() / 2 >= count {
                floor = logits[*kept.select_nth_unstable_by(count - 1, |&a, &b| rank(logits, a, b)).1];
                kept.truncate(count);
            }
        }
    }
    kept.sort_unstable_by(|&a, &b| rank(logits, a, b));
    kept.truncate(count);
    kept
}

/// The columns that pass `top_k` and then `top_p`, or `None` if all do.
#[inline(always)]
fn shortlist(logits: &[f32], weights: &[f32], pick: &Pick) -> Option<Vec<usize>> {
    let (mut columns, total) = if (1..logits.len()).contains(&pick.top_k) {
        let columns = best(logits, pick.top_k);
        let total = columns.iter().map(|&column| f64::from(weights[column])).sum();
        (columns, total)
    } else if pick.top_p < 1.0 {
        // Tokens under this floor can't together hold the share that `top_p` cuts off, so they need no sorting.
        let total = math::sum(weights);
        let floor = ((1.0 - pick.top_p) * total / weights.len() as f32).min(1.0);
        let mut columns: Vec<_> = (0..weights.len()).filter(|&column| weights[column] >= floor).collect();
        columns.sort_unstable_by(|&a, &b| rank(logits, a, b));
        (columns, f64::from(total))
    } else {
        return None;
    };
    let mut mass = 0.0;
    let last = columns.iter().position(|&column| {
        mass += f64::from(weights[column]);
        mass >= f64::from(pick.top_p) * total
    });
    columns.truncate(last.map_or(usize::MAX, |last| last + 1));
    Some(columns)
}

/// Gumbel-max, in the form that needs fewer logarithms: the largest weight over its exponential noise wins.
fn race(columns: impl IntoIterator<Item = usize>, weights: &[f32], pick: &Pick, token: impl Fn(usize) -> u32) -> usize {
    let key = mix(mix(pick.seed) ^ u64::from(pick.position));
    let mut winner = 0;
    let mut record = 0.0;
    for column in columns {
        let bits = mix(key ^ mix(token(column).into()));
        let uniform = ((bits >> 12) as f64 + 0.5) / (1u64 << 52) as f64;
        let weight = f64::from(weights[column]);
        // The noise is at least `uniform`, which rules out nearly every token.
        if weight > record * uniform && weights[column] >= pick.min_p {
            let score = weight / -libm::log1p(-uniform);
            if score > record {
                winner = column;
                record = score;
            }
        }
    }
    winner
}

/// One step of the SplitMix64 generator. Changing it would change every seeded answer.
fn mix(state: u64) -> u64 {
    let z = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Change, LogitsEdit};

    const PLAIN: Pick = Pick { temperature: 1.0, seed: 3, ..Pick::GREEDY };
    const SHARES: [f32; 5] = [0.15, 0.4, 0.05, 0.3, 0.1];

    fn assert_drawn_in_proportion(pick: Pick, expected: [f32; 5]) {
        const DRAWS: u32 = 20_000;
        let mut counts = [0.0; 5];
        for position in 0..DRAWS {
            counts[sample(&SHARES.map(f32::ln), None, &Pick { position, ..pick }).unwrap().token as usize] += 1.0;
        }
        for (count, weight) in counts.into_iter().zip(expected) {
            let mean = DRAWS as f32 * weight / expected.iter().sum::<f32>();
            assert!((count - mean).abs() <= 4.0 * mean.sqrt(), "{pick:?} drew {counts:?}");
        }
    }

    #[test]
    fn draws_follow_the_distribution_that_the_settings_leave() {
        assert_drawn_in_proportion(PLAIN, SHARES);
        assert_drawn_in_proportion(Pick { temperature: 0.5, ..PLAIN }, SHARES.map(|share| share * share));
        assert_drawn_in_proportion(Pick { top_k: 2, ..PLAIN }, [0.0, 0.4, 0.0, 0.3, 0.0]);
        assert_drawn_in_proportion(Pick { top_p: 0.8, ..PLAIN }, [0.15, 0.4, 0.0, 0.3, 0.0]);
        assert_drawn_in_proportion(Pick { top_k: 3, top_p: 0.8, ..PLAIN }, [0.0, 0.4, 0.0, 0.3, 0.0]);
        assert_drawn_in_proportion(Pick { top_p: 1e-9, ..PLAIN }, [0.0, 1.0, 0.0, 0.0, 0.0]);
        assert_drawn_in_proportion(Pick { temperature: 1e-40, ..PLAIN }, [0.0, 1.0, 0.0, 0.0, 0.0]);
    }

    #[test]
    fn min_p_and_top_n_sigma_cut_where_they_are_defined_to() {
        assert_drawn_in_proportion(Pick { min_p: 0.3, ..PLAIN }, [0.15, 0.4, 0.0, 0.3, 0.0]);
        assert_drawn_in_proportion(Pick { min_p: 0.3, temperature: 0.5, ..PLAIN }, [0.0, 0.16, 0.0, 0.09, 0.0]);
        assert_drawn_in_proportion(Pick { min_p: 1.0, ..PLAIN }, [0.0, 1.0, 0.0, 0.0, 0.0]);
        // The logits' deviation is 0.749, and they lie 0.98, 0, 2.08, 0.29 and 1.39 under the highest.
        assert_drawn_in_proportion(Pick { top_n_sigma: 1.3, ..PLAIN }, [0.0, 0.4, 0.0, 0.3, 0.0]);
        assert_drawn_in_proportion(Pick { top_n_sigma: 1.32, ..PLAIN }, [0.15, 0.4, 0.0, 0.3, 0.0]);
        let hot = Pick { top_n_sigma: 1.3, temperature: 1e6, ..PLAIN };
        assert_drawn_in_proportion(hot, [0.0, 1.0, 0.0, 1.0, 0.0]);
    }

    #[test]
    fn an_edit_changes_the_draw_and_not_the_scores() {
        let changes = vec![
            Change { bias: 2f32.ln(), ..Change::none(0) },
            Change { repetition: 2.0, ..Change::none(1) },
            Change { penalty: 4f32.ln(), ..Change::none(4) },
        ];
        let edit = LogitsEdit { changes, allowed: Some(vec![0b10111]) };
        let pick = Pick { edit: Some(&edit), ..PLAIN };
        assert_drawn_in_proportion(pick, [0.3, 0.16, 0.05, 0.0, 0.025]);
        assert_drawn_in_proportion(Pick { top_k: 2, ..pick }, [0.3, 0.16, 0.0, 0.0, 0.0]);

        let greedy = Pick { temperature: 0.0, logprobs: Some(1), entropy: true, ..pick };
        let sample = sample(&SHARES.map(f32::ln), None, &greedy).unwrap();
        let entropy: f32 = SHARES.iter().map(|share| -share * share.ln()).sum();
        assert_eq!((sample.token, sample.top[0].0), (0, 1));
        assert!((sample.logprob.unwrap() - 0.15f32.ln()).abs() + (sample.entropy.unwrap() - entropy).abs() < 1e-5);
    }

    #[test]
    fn noise_follows_the_token_and_not_its_column() {
        let logits = SHARES.map(f32::ln);
        for position in 0..200 {
            let pick = Pick { position, ..PLAIN };
            let whole = sample(&logits, None, &pick).unwrap().token;
            let part = sample(&[logits[3], logits[1]], Some(&[3, 1]), &pick).unwrap().token;
            assert!(part == whole || ![3, 1].contains(&whole));
        }
    }

    #[test]
    fn scores_ignore_temperature_and_thresholds() {
        let pick = Pick { forced: Some(2), temperature: 0.3, top_k: 1, logprobs: Some(2), ..PLAIN };
        let sample = sample(&SHARES.map(|share| share.ln() + 7.0), None, &pick).unwrap();
        assert_eq!((sample.token, sample.top[0].0, sample.top[1].0, sample.top.len()), (2, 1, 3, 2));
        assert!((sample.logprob.unwrap() - 0.05f32.ln()).abs() < 1e-5 && (sample.top[0].1 - 0.4f32.ln()).abs() < 1e-5);
    }

    #[test]
    fn ties_go_to_the_lowest_column() {
        let logits = [1.0, 2.0, 0.0, 2.0, 2.0, 1.0, 2.0];
        assert_eq!(sample(&logits, None, &Pick { temperature: 0.0, ..PLAIN }).unwrap().token, 1);
        assert_eq!(best(&logits, 2), [1, 3]);
    }

    #[test]
    fn logits_that_are_not_finite_give_nothing() {
        for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            assert_eq!(sample(&[0.0, bad], None, &PLAIN), None);
        }
    }
}

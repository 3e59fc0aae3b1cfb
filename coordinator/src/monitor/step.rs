//! Where one step spent its time, on the coordinator's clock.

use std::time::{Duration, Instant};

use baton_wire::{SpanKind, StageTime, Stamp, Step, StepId};

#[derive(Clone, Debug)]
pub struct StepTrace {
    pub id: StepId,
    pub sent: Instant,
    pub round_trip: Duration,
    /// Its tokens, and how many of them were prefill.
    pub rows: u32,
    pub prefill_rows: u32,
    /// One for each stage, in order.
    pub visits: Vec<Visit>,
}

/// Times since the step was sent.
#[derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize, Clone, Copy, Debug, PartialEq)]
pub struct Visit {
    pub received: Duration,
    pub started: Duration,
    pub finished: Duration,
    /// Those that the stage computed. The others were void.
    pub rows: u32,
}

impl StepTrace {
    pub(crate) fn begin(step: &Step) -> Self {
        let mut rows = 0;
        let mut prefill_rows = 0;
        for span in &step.spans {
            rows += span.rows() as u32;
            prefill_rows += if span.kind == SpanKind::Window { 0 } else { span.tokens.len() as u32 };
        }
        Self { id: step.id, sent: Instant::now(), round_trip: Duration::ZERO, rows, prefill_rows, visits: Vec::new() }
    }

    /// Each stamp comes with how far its stage's clock is ahead. That is an estimate, so it only decides how the time
    /// that no stage accounts for is shared among the links: the order of events and the stages' own times are exact.
    pub(crate) fn end(
        &mut self,
        round_trip: Duration,
        times: &[StageTime],
        stamps: impl Iterator<Item = (Stamp, i64)>,
    ) {
        let micros = |count: u32| Duration::from_micros(count.into());
        let mut still_held: Duration = times.iter().map(|time| micros(time.held_micros)).sum();
        let sent = baton_wire::clock(self.sent);
        let mut earliest = Duration::ZERO;
        for (time, (stamp, lead)) in times.iter().zip(stamps) {
            let arrival = Duration::from_micros(stamp.arrival.saturating_sub_signed(lead).saturating_sub(sent));
            let received = arrival.min(round_trip.saturating_sub(still_held)).max(earliest);
            let finished = received + micros(time.held_micros);
            let started = finished.saturating_sub(micros(time.compute_micros)).max(received);
            self.visits.push(Visit { received, started, finished, rows: stamp.rows });
            earliest = finished;
            still_held -= micros(time.held_micros);
        }
        self.round_trip = round_trip;
    }

    /// The time on each link: to the first stage, between stages, and back.
    pub fn transits(&self) -> impl Iterator<Item = Duration> {
        let departures = [Duration::ZERO].into_iter().chain(self.visits.iter().map(|visit| visit.finished));
        let arrivals = self.visits.iter().map(|visit| visit.received).chain([self.round_trip]);
        arrivals.zip(departures).map(|(arrival, departure)| arrival.saturating_sub(departure))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A trip of 20 ms over two stages that each hold the step for 3 ms, which arrives after 1 and 14 ms.
    fn transits(true_leads: [i64; 2], assumed_leads: [i64; 2]) -> Vec<u128> {
        let mut trace = StepTrace::begin(&Step::default());
        let sent = baton_wire::clock(trace.sent) as i64;
        let stamp =
            |stage: usize| Stamp { arrival: (sent + [1000, 14_000][stage] + true_leads[stage]) as u64, rows: 1 };
        let times = [StageTime { compute_micros: 2000, held_micros: 3000 }; 2];
        trace.end(Duration::from_millis(20), &times, (0..2).map(stamp).zip(assumed_leads));
        assert!(trace.visits.iter().all(|visit| (visit.started - visit.received).as_millis() == 1));
        trace.transits().map(|transit| transit.as_millis()).collect()
    }

    #[test]
    fn clocks_that_differ_give_each_link_its_time() {
        assert_eq!(transits([5_000_000_000, 70], [5_000_000_000, 70]), [1, 10, 3]);
    }

    #[test]
    fn a_wrong_estimate_of_a_clock_cannot_reorder_events_or_add_time() {
        assert_eq!(transits([9_000_000, 0], [0, 0]), [14, 0, 0]);
        assert_eq!(transits([0, 0], [0, i64::MAX]), [1, 0, 13]);
    }
}

//! Timing the links between stages, and trying broken ones again.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use baton_wire::{ToStage, Traffic};

use super::hosts::{Host, Hosts, LinkState};

/// How often a broken link is tried again.
const REMEASURE: Duration = Duration::from_secs(1);

/// A round trip is revised only if it proves shorter by this factor.
const CLEARLY_SHORTER: f64 = 1.5;

impl Hosts {
    pub fn forget_links(&mut self, address: &str) {
        self.links.remove(address);
        self.links.values_mut().for_each(|links| _ = links.remove(address));
    }

    fn link(&self, from: &str, to: &str) -> Option<&LinkState> {
        self.links.get(from)?.get(to)
    }

    fn set_link(&mut self, from: &str, to: String, state: LinkState) {
        self.links.entry(from.into()).or_default().insert(to, state);
    }

    fn link_states(&self) -> impl Iterator<Item = &LinkState> {
        self.links.values().flat_map(BTreeMap::values)
    }

    /// Has a stage time its links to all the others. They are taken to be the same both ways.
    pub fn measure_from(&mut self, address: &str) {
        let others = self.all.iter().filter(|other| other.is_connected() && other.address() != address);
        for other in others.map(|other| other.address().to_owned()).collect::<Vec<_>>() {
            self.send(address, ToStage::Measure(other.clone()));
            self.set_link(address, other, LinkState::Measuring);
        }
    }

    pub fn break_link(&mut self, now: Instant, from: &str, to: String, reason: String) {
        self.set_link(from, to, LinkState::Broken(reason, Some(now + REMEASURE)));
    }

    /// Returns whether it was the last that was awaited, or shows that a broken link works again.
    pub fn measured(&mut self, now: Instant, from: &str, to: String, micros: Option<u32>) -> bool {
        let is_new = micros.is_some() || self.link(from, &to) == Some(&LinkState::Measuring);
        match (self.link(from, &to), micros) {
            (None, _) => {}
            (_, Some(micros)) => self.set_link(from, to, LinkState::RoundTrip(Duration::from_micros(micros.into()))),
            (Some(LinkState::Broken(reason, _)), None) => self.break_link(now, from, to, reason.clone()),
            (_, None) => {
                let reason = format!("stage {from} cannot reach {to} over UDP");
                self.break_link(now, from, to, reason)
            }
        }
        is_new && !self.is_measuring()
    }

    /// A link may have been timed while it or a host was busy, so a shorter round trip in a stage's last heartbeat
    /// takes the place of that. `next` follows the stage in its pipeline. Returns whether any did.
    pub fn revise_round_trips(&mut self, index: usize, next: Option<&str>) -> bool {
        let revise = |known: Option<&mut Duration>, traffic: Option<Traffic>| {
            let seen = traffic.map(|traffic| Duration::from_micros(traffic.least_round_trip_micros.into()));
            let shorter = known.zip(seen).filter(|(known, seen)| seen.mul_f64(CLEARLY_SHORTER) < **known);
            shorter.map(|(known, seen)| *known = seen).is_some()
        };
        let host = &mut self.all[index];
        let mut is_revised = revise(host.round_trip.as_mut(), host.heartbeat.coordinator_link);
        for (from, to) in next.into_iter().flat_map(|next| [(host.address(), next), (next, host.address())]) {
            if let Some(LinkState::RoundTrip(known)) = self.links.get_mut(from).and_then(|links| links.get_mut(to)) {
                is_revised |= revise(Some(known), host.heartbeat.next_link);
            }
        }
        is_revised
    }

    pub fn is_measuring(&self) -> bool {
        self.link_states().any(|link| *link == LinkState::Measuring)
    }

    /// Why one of the links is broken, if any is.
    pub fn broken_link(&self) -> Option<&String> {
        self.link_states().find_map(|link| if let LinkState::Broken(reason, _) = link { Some(reason) } else { None })
    }

    /// One way, in seconds. A link that was never timed is guessed from the coordinator's own.
    pub fn delay(&self, from: &Host, to: &Host) -> f64 {
        match self.link(from.address(), to.address()).or(self.link(to.address(), from.address())) {
            Some(LinkState::Broken(..)) => f64::INFINITY,
            Some(LinkState::RoundTrip(time)) => time.as_secs_f64() / 2.0,
            Some(LinkState::Measuring) | None => {
                from.round_trip.max(to.round_trip).unwrap_or_default().as_secs_f64() / 2.0
            }
        }
    }

    pub(super) fn retry_links(&mut self, now: Instant) {
        let mut due = Vec::new();
        for (from, links) in &mut self.links {
            for (to, state) in links {
                if let LinkState::Broken(_, retry) = state
                    && retry.take_if(|retry| *retry <= now).is_some()
                {
                    due.push((from.clone(), to.clone()));
                }
            }
        }
        due.into_iter().for_each(|(from, to)| self.send(&from, ToStage::Measure(to)));
    }
}

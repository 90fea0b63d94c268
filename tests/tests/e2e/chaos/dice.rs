//! Choices that follow from a seed.

use std::hash::{DefaultHasher, Hasher};
use std::time::Duration;

pub struct Dice(DefaultHasher);

impl Dice {
    pub fn new(seed: u64) -> Self {
        let mut state = DefaultHasher::new();
        state.write_u64(seed);
        Self(state)
    }

    /// Dice for another thread.
    pub fn fork(&mut self) -> Self {
        Self::new(self.below(usize::MAX) as u64)
    }

    pub fn below(&mut self, bound: usize) -> usize {
        self.0.write_u8(0);
        self.0.finish() as usize % bound
    }

    pub fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == 0
    }

    pub fn pause(&mut self, most_milliseconds: usize) {
        std::thread::sleep(Duration::from_millis(self.below(most_milliseconds) as u64));
    }
}

//! How the pool's connections are shared among routes, as pure decisions.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    Read,
    Write,
}

/// A route may hold this many connections for each one that is free.
const HELD_PER_FREE: usize = 3;

/// The connections in use, by kind of access.
#[derive(Clone, Copy, Debug)]
pub struct Shares {
    pub size: usize,
    pub held: [usize; 2],
}

impl Shares {
    /// Whether a route that holds `by_route` connections may take another.
    pub fn allows(&self, access: Access, by_route: usize) -> bool {
        let (free, by_kind) = (self.size - self.held.iter().sum::<usize>(), self.held[access as usize]);
        // Neither kind may take every connection, so reads cannot starve writes, nor writes reads.
        // Writes leave more, since a connection cannot be taken back from one.
        let kept_back = self.size.div_ceil(if access == Access::Read { 16 } else { 8 });
        let room = (self.size - kept_back).max(1).saturating_sub(by_kind).min(free);
        if by_route == 0 {
            return room > 0;
        }
        // The last place is for a route that has none. A lone route in a small pool may use it.
        by_route < free * HELD_PER_FREE && room > usize::from(by_route < by_kind)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// What each of some routes gets, if each in turn takes all that it may.
    fn greedily<const N: usize>(size: usize, routes: [Access; N]) -> [usize; N] {
        let mut shares = Shares { size, held: [0; 2] };
        routes.map(|access| {
            let before = shares.held[access as usize];
            while shares.allows(access, shares.held[access as usize] - before) {
                shares.held[access as usize] += 1;
            }
            shares.held[access as usize] - before
        })
    }

    #[test]
    fn two_stuck_routes_leave_room_for_another_read_and_for_a_write() {
        assert_eq!(greedily(16, [Access::Read, Access::Read, Access::Read, Access::Write]), [12, 2, 1, 1]);
    }

    #[test]
    fn stuck_writes_leave_two_connections_for_reads() {
        assert_eq!(greedily(16, [Access::Write, Access::Write, Access::Write, Access::Read]), [12, 1, 1, 2]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_pool_is_never_exceeded_and_neither_kind_starves(size in 2..200usize) {
            for (first, other) in [(Access::Read, Access::Write), (Access::Write, Access::Read)] {
                let taken = greedily(size, [first, first, first, first, other, other]);
                prop_assert!(taken.iter().sum::<usize>() <= size && taken[0] >= size / 2 && taken[4] > 0);
            }
        }
    }
}

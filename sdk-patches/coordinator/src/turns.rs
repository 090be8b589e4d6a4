//! While a member has the turn at a file's shared pages, those that it holds are not recalled for
//! other mappings. The member itself says when its turn is over.

use crate::members::Notice;
use crate::{Asker, Coordinator, Id, Outcome, Request, wait_until};
use serde::{Deserialize, Serialize};

/// Why the asker of a page should get the turn.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd, Serialize, Deserialize)]
pub enum Claim {
    #[default]
    None,
    /// It has waited for a busy member, and would otherwise get only one page in each round.
    HasWaited,
    IsBusy,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Turn {
    member: Id,
    claim: Claim,
    is_wanted: bool,
}

impl Coordinator {
    /// `holders` have the page that `member` is asking for. Says whether it has the turn.
    pub(crate) fn respect_turn(
        &mut self,
        inode: Id,
        member: Id,
        holders: &[Id],
        claim: &mut Claim,
    ) -> Outcome<bool> {
        if *claim != Claim::None {
            self.turns.entry(inode).or_insert(Turn { member, claim: *claim, is_wanted: false });
        }
        let Some(turn) = self.turns.get_mut(&inode) else { return Ok(false) };
        let is_rival = *claim != Claim::None && !holders.is_empty();
        let must_wait = turn.member != member && (is_rival || holders.contains(&turn.member));
        if must_wait && turn.claim == Claim::IsBusy && *claim == Claim::None {
            *claim = Claim::HasWaited;
        }
        if must_wait && !core::mem::replace(&mut turn.is_wanted, true) {
            let after = self.members.get(turn.member).grants;
            self.members.notify(turn.member, Notice::EndTurn { after });
        }
        wait_until(!must_wait).map(|()| turn.member == member)
    }

    pub(crate) fn end_turns(&mut self, member: Id) {
        self.turns.retain(|_, turn| turn.member != member);
    }
}

/// The answer to [`Notice::EndTurn`].
#[derive(Serialize, Deserialize)]
pub struct EndTurn;

impl Request for EndTurn {
    type Reply = ();

    fn serve(&mut self, state: &mut Coordinator, asker: Asker) -> Outcome<()> {
        state.end_turns(asker.member);
        Ok(())
    }
}

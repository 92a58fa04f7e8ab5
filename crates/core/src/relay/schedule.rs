//! Which request the master gets next. No sockets, and the time is an argument.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use saltgate_proto::id::MinionId;
use sha2::{Digest, Sha256};
use tokio::sync::{oneshot, watch};

use super::backlog::{Backlog, Kept, Serial};
use super::reply::Reply;
use super::window::{Number, Size, Window};
use crate::limits::{self, FREE_BYTES, FairQueue, Place};

/// What a waiting request costs besides its bytes, so that the limit on bytes bounds their number.
const OVERHEAD_BYTES: usize = 1024;
/// How often a return is sent that gets no reply. It may be what kills the master's workers.
const MOST_TRIES: u8 = 5;
/// A resend of a request that the master has had for this long is sent on, since the worker may be
/// dead or held up. No minion with Salt's defaults resends sooner.
const RESEND_AFTER: Duration = Duration::from_secs(4);

/// What a request is for. The earlier, the sooner it is served.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// A job's result. It is delivered even if its minion has left.
    Return,
    /// A sign-in that the master is to answer.
    SignIn,
    /// Files, events, the mine and all else.
    Ordinary,
    /// Pillar, which costs the master far more than the rest.
    Pillar,
    /// A ping, or a request whose sender cannot be told.
    Unproven,
}

impl Class {
    /// Every class, the most urgent first.
    pub const ALL: [Self; 5] =
        [Self::Return, Self::SignIn, Self::Ordinary, Self::Pillar, Self::Unproven];

    /// Its turns in each round, while every class has work.
    fn share(self) -> u32 {
        match self {
            Self::Return => 16,
            Self::SignIn | Self::Ordinary => 8,
            Self::Pillar | Self::Unproven => 1,
        }
    }

    /// The eighths of the byte limit that it may fill, so that no class shuts another out.
    fn eighths(self) -> usize {
        match self {
            Self::Return => 3,
            Self::Ordinary | Self::Unproven | Self::SignIn => 1,
            Self::Pillar => 2,
        }
    }
}

/// A SHA-256 digest.
pub type Name = [u8; 32];

pub struct QueuedRequest {
    pub class: Class,
    /// Who sent it. Senders take turns.
    pub sender: u64,
    /// The minion whose session file the master will touch.
    pub minion: Option<MinionId>,
    /// For a return, what stays the same when its minion encrypts it again.
    pub content: Option<Name>,
    /// The envelope, as it came.
    pub body: Vec<u8>,
}

struct Entry {
    class: Class,
    sender: u64,
    minion: Option<MinionId>,
    content: Option<Name>,
    body: Arc<Vec<u8>>,
    /// Its class had no room for it, so its bytes count against its connection.
    is_overflow: bool,
    /// Only a return has one, and only while the spool has room.
    serial: Option<Serial>,
    /// How often the master was sent it and gave no reply.
    tries: u8,
    waiters: Vec<oneshot::Sender<Reply>>,
    /// `None` once it is with the master.
    place: Option<Place>,
    /// Its latest trip to the master, and when that began.
    sent: Option<(Number, Instant)>,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Admitted {
    Queued,
    /// It is a resend, and the master will see only one of the two.
    Merged,
    /// Only a large sign-in is turned away.
    Full,
}

/// One sending of a request. After a resend, a request can be on two trips at once.
pub(super) struct Trip {
    pub name: Name,
    pub class: Class,
    /// It must not leave until this is closed.
    pub hold: Option<watch::Receiver<()>>,
    number: Number,
    minion: Option<MinionId>,
}

pub(super) enum TripEnd {
    /// It is over, and these wait for its reply.
    Ended(Vec<oneshot::Sender<Reply>>),
    /// It is a return that got no reply, and is queued again.
    Retried,
    /// It got no reply, but a later trip has taken this one's place.
    Superseded,
}

/// A request that is now with the master.
pub(super) struct Taken {
    pub trip: Trip,
    /// Resolves when it no longer has a place in the window.
    pub set_aside: oneshot::Receiver<()>,
    pub body: Arc<Vec<u8>>,
    pub tries: u8,
}

struct Lane {
    queue: FairQueue<Name>,
    turns_left: u32,
    /// Queued, or with the master.
    requests: usize,
    bytes: usize,
    overflow_bytes: usize,
}

pub(super) struct Schedule {
    entries: HashMap<Name, Entry>,
    /// The returns that are not sent yet, by content.
    unsent_returns: HashMap<Name, Name>,
    /// How many requests each minion has with the master.
    upstream: HashMap<MinionId, usize>,
    /// The minions whose requests are held back, and some whose hold has just ended.
    holds: HashMap<MinionId, watch::Receiver<()>>,
    lanes: [Lane; 5],
    pub window: Window,
    byte_limit: usize,
    /// No more returns are sent, since the daemon is stopping.
    pub returns_are_held: bool,
    pub backlog: Backlog,
}

pub(super) fn name_of(body: &[u8]) -> Name {
    Sha256::digest(body).into()
}

impl Schedule {
    /// Each class may have `window` requests with the master at once.
    pub(super) fn new(window: Size, byte_limit: usize) -> Self {
        let lanes = Class::ALL.map(|class| Lane {
            // One minion's other requests keep their order.
            queue: if class == Class::SignIn {
                FairQueue::new()
            } else {
                FairQueue::with_patience(Duration::MAX)
            },
            turns_left: class.share(),
            requests: 0,
            bytes: 0,
            overflow_bytes: 0,
        });
        Self {
            entries: HashMap::new(),
            unsent_returns: HashMap::new(),
            upstream: HashMap::new(),
            holds: HashMap::new(),
            lanes,
            window: Window::new(window),
            byte_limit,
            returns_are_held: false,
            backlog: Backlog::default(),
        }
    }

    pub(super) fn admit(
        &mut self,
        name: Name,
        request: QueuedRequest,
        waiter: oneshot::Sender<Reply>,
        now: Instant,
    ) -> Admitted {
        if let Some(same) = self.entries.get_mut(&name) {
            same.waiters.push(waiter);
            return if self.send_again(name, now) { Admitted::Queued } else { Admitted::Merged };
        }
        let (class, content) = (request.class, request.content);
        // The reply is tied to the newer copy's nonce, so that is the copy to keep.
        let older = content.and_then(|content| self.unsent_returns.get(&content).copied());
        let older = older.and_then(|older| self.remove(&older));
        let mut entry = Entry::new(request);
        let lane = &self.lanes[class as usize];
        // An empty class takes one request of any size.
        let bytes = lane.bytes + entry.cost();
        entry.is_overflow = lane.bytes > 0 && bytes > self.byte_limit / 8 * class.eighths();
        // A connection has one sign-in at most, so small ones are bounded anyway.
        if entry.is_overflow && class == Class::SignIn && entry.body.len() > FREE_BYTES {
            return Admitted::Full;
        }
        entry.waiters.push(waiter);
        // No connection holds what an earlier run kept, so each run could add to the spool.
        let fits_spool = !entry.is_overflow || (bytes + lane.overflow_bytes) / 2 <= self.byte_limit;
        older.iter().for_each(|older| entry.succeed(older, &mut self.backlog));
        if class == Class::Return && entry.serial.is_none() && fits_spool {
            entry.serial = Some(self.backlog.add(entry.kept(), now));
        }
        self.enqueue(name, entry, now);
        if older.is_some() { Admitted::Merged } else { Admitted::Queued }
    }

    /// Queues a request that has been with the master for long. The first reply to come ends it.
    fn send_again(&mut self, name: Name, now: Instant) -> bool {
        let Some(entry) = self.entries.get(&name) else { return false };
        let has_twin = entry.content.is_some_and(|it| self.unsent_returns.contains_key(&it));
        let overdue = entry.sent.filter(|&(_, sent)| now.duration_since(sent) >= RESEND_AFTER);
        let Some((number, _)) = overdue.filter(|_| entry.place.is_none() && !has_twin) else {
            return false;
        };
        self.window.set_aside(entry.class, number);
        self.remove(&name).map(|entry| self.enqueue(name, entry, now)).is_some()
    }

    /// Queues a return that is in the spool. An earlier run had room for it, so this one has too.
    pub(super) fn restore(
        &mut self,
        name: Name,
        request: QueuedRequest,
        serial: Serial,
        tries: u8,
        now: Instant,
    ) {
        let has_twin = request.content.is_some_and(|it| self.unsent_returns.contains_key(&it));
        if has_twin || self.entries.contains_key(&name) {
            return self.backlog.remove(serial);
        }
        self.enqueue(name, Entry { serial: Some(serial), tries, ..Entry::new(request) }, now);
    }

    fn enqueue(&mut self, name: Name, mut entry: Entry, now: Instant) {
        let lane = &mut self.lanes[entry.class as usize];
        *lane.account_of(&entry) += entry.cost();
        lane.requests += 1;
        entry.place = Some(lane.queue.push(limits::Class::Known, entry.sender, now, name));
        self.unsent_returns.extend(entry.content.map(|content| (content, name)));
        self.entries.insert(name, entry);
    }

    /// Notes that a waiter has gone, and says whether that dropped the request.
    pub(super) fn leave(&mut self, name: &Name) -> bool {
        let Some(entry) = self.entries.get_mut(name) else {
            return false;
        };
        entry.waiters.retain(|waiter| !waiter.is_closed());
        let pointless =
            entry.waiters.is_empty() && entry.place.is_some() && entry.class != Class::Return;
        pointless && self.remove(name).is_some()
    }

    pub(super) fn is_sent(&self, name: &Name) -> bool {
        self.entries.get(name).is_none_or(|entry| entry.place.is_none())
    }

    pub(super) fn is_overflow(&self, name: &Name) -> bool {
        self.entries.get(name).is_some_and(|entry| entry.is_overflow)
    }

    pub(super) fn is_awaited(&self, name: &Name) -> bool {
        self.entries.get(name).is_some_and(|entry| !entry.waiters.is_empty())
    }

    /// Holds the minion's requests back until the result is dropped. `None` if the master has one.
    pub(super) fn hold(&mut self, minion: &MinionId) -> Option<watch::Sender<()>> {
        self.holds.retain(|_, hold| hold.has_changed().is_ok());
        (!self.upstream.contains_key(minion)).then(|| {
            let (hold, held) = watch::channel(());
            self.holds.insert(minion.clone(), held);
            hold
        })
    }

    pub(super) fn has_work(&self) -> bool {
        Class::ALL.into_iter().any(|class| self.can_go(class))
    }

    fn can_go(&self, class: Class) -> bool {
        self.lanes[class as usize].queued() > 0
            && self.window.has_room(class)
            && !(class == Class::Return && self.returns_are_held)
    }

    /// The most urgent class that has a turn left. When none has, a new round begins.
    pub(super) fn take(&mut self, now: Instant) -> Option<Taken> {
        let ready = || Class::ALL.into_iter().filter(|&class| self.can_go(class));
        let with_turn = ready().find(|&class| self.lanes[class as usize].turns_left > 0);
        let class = with_turn.or_else(|| ready().next());
        if with_turn.is_none() {
            for (lane, class) in self.lanes.iter_mut().zip(Class::ALL) {
                lane.turns_left = class.share();
            }
        }
        let lane = &mut self.lanes[class? as usize];
        let name = lane.queue.pop(now)?;
        let entry = self.entries.get_mut(&name)?;
        let (number, set_aside) = self.window.enter(entry.class, now);
        (lane.turns_left, entry.place, entry.sent) =
            (lane.turns_left - 1, None, Some((number, now)));
        entry.content.map(|content| self.unsent_returns.remove(&content));
        if let Some(minion) = &entry.minion {
            *self.upstream.entry(minion.clone()).or_default() += 1;
        }
        let hold = entry.minion.as_ref().and_then(|minion| self.holds.get(minion)).cloned();
        let trip = Trip { name, class: entry.class, hold, number, minion: entry.minion.clone() };
        Some(Taken { trip, set_aside, body: Arc::clone(&entry.body), tries: entry.tries })
    }

    pub(super) fn land(&mut self, trip: &Trip, is_answered: bool, now: Instant) -> TripEnd {
        self.window.leave(trip.class, trip.number, is_answered, now);
        let upstream = trip.minion.as_ref().and_then(|id| self.upstream.remove_entry(id));
        if let Some((minion, count)) = upstream {
            self.upstream.extend((count > 1).then_some((minion, count - 1)));
        }
        let is_latest = |entry: &Entry| {
            entry.place.is_none() && entry.sent.is_some_and(|(number, _)| number == trip.number)
        };
        if !is_answered && !self.entries.get(&trip.name).is_some_and(is_latest) {
            TripEnd::Superseded
        } else if !is_answered && self.retry(&trip.name, now) {
            TripEnd::Retried
        } else {
            TripEnd::Ended(self.finish(&trip.name))
        }
    }

    /// Ends a request, and gives those who wait for its reply.
    fn finish(&mut self, name: &Name) -> Vec<oneshot::Sender<Reply>> {
        let Some(entry) = self.remove(name) else { return Vec::new() };
        entry.serial.inspect(|&serial| self.backlog.remove(serial));
        entry.waiters
    }

    /// Queues a return again that got no reply, if it has tries left. Says whether it did.
    fn retry(&mut self, name: &Name, now: Instant) -> bool {
        let may = |entry: &Entry| entry.class == Class::Return && entry.tries < MOST_TRIES - 1;
        let found = self.entries.get(name).is_some_and(may).then(|| self.remove(name));
        let Some(mut entry) = found.flatten() else { return false };
        entry.tries += 1;
        let resent = entry.content.and_then(|content| self.unsent_returns.get(&content));
        match resent.and_then(|resent| self.entries.get_mut(resent)) {
            Some(resent) => resent.succeed(&entry, &mut self.backlog),
            None => {
                entry.serial.inspect(|&serial| self.backlog.update(serial, entry.kept()));
                self.enqueue(*name, entry, now);
            }
        }
        true
    }

    /// Whether a return is with the master, or will be sent to it.
    pub(super) fn delivers_returns(&self) -> bool {
        let lane = &self.lanes[Class::Return as usize];
        lane.requests > lane.queued() || (lane.requests > 0 && !self.returns_are_held)
    }

    /// How many returns the master has not answered.
    pub(super) fn returns(&self) -> usize {
        self.lanes[Class::Return as usize].requests
    }

    /// How many requests are held, and their cost in bytes.
    pub(super) fn load(&self) -> (usize, usize) {
        (self.entries.len(), self.lanes.iter().map(|lane| lane.bytes + lane.overflow_bytes).sum())
    }

    fn remove(&mut self, name: &Name) -> Option<Entry> {
        let entry = self.entries.remove(name)?;
        let lane = &mut self.lanes[entry.class as usize];
        *lane.account_of(&entry) -= entry.cost();
        lane.requests -= 1;
        if let Some(place) = entry.place {
            entry.content.map(|content| self.unsent_returns.remove(&content));
            lane.queue.remove(place);
        }
        Some(entry)
    }
}

impl Entry {
    fn new(QueuedRequest { class, sender, minion, content, body }: QueuedRequest) -> Self {
        Self {
            class,
            sender,
            minion,
            content,
            body: body.into(),
            is_overflow: false,
            serial: None,
            tries: 0,
            waiters: Vec::new(),
            place: None,
            sent: None,
        }
    }

    fn cost(&self) -> usize {
        self.body.len() + OVERHEAD_BYTES
    }

    fn kept(&self) -> Kept {
        Kept { tries: self.tries, body: Arc::clone(&self.body) }
    }

    /// Takes an older copy's place in the spool, so that one of the two is on disk at each moment.
    fn succeed(&mut self, older: &Self, backlog: &mut Backlog) {
        self.tries = self.tries.max(older.tries);
        let own = older.serial.and_then(|older| self.serial.replace(older));
        own.inspect(|&own| backlog.remove(own));
        self.serial.inspect(|&serial| backlog.update(serial, self.kept()));
    }
}

impl Lane {
    fn account_of(&mut self, entry: &Entry) -> &mut usize {
        if entry.is_overflow { &mut self.overflow_bytes } else { &mut self.bytes }
    }

    fn queued(&self) -> usize {
        self.queue.len(limits::Class::Known)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hand_in(
        schedule: &mut Schedule,
        class: Class,
        body: &str,
        content: Option<Name>,
    ) -> (Admitted, oneshot::Receiver<Reply>) {
        let (waiter, reply) = oneshot::channel();
        let request = QueuedRequest { class, sender: 0, minion: None, content, body: body.into() };
        (schedule.admit(name_of(body.as_bytes()), request, waiter, Instant::now()), reply)
    }

    fn serve(schedule: &mut Schedule) -> Option<Taken> {
        schedule
            .take(Instant::now())
            .inspect(|it| _ = schedule.land(&it.trip, true, Instant::now()))
    }

    #[test]
    fn a_hold_keeps_back_only_its_minions_requests_and_only_while_it_lasts() {
        let mut schedule = Schedule::new(Size::Fixed(9), 1 << 30);
        let [held, other] = [b"a", b"b"].map(|id| MinionId::offered(id).unwrap());
        let hold = schedule.hold(&held).unwrap();
        let [first, second] = [&held, &other].map(|id| {
            let (minion, body) = (Some(id.clone()), id.as_str().into());
            let request =
                QueuedRequest { class: Class::Return, sender: 0, minion, content: None, body };
            schedule.admit(name_of(&request.body), request, oneshot::channel().0, Instant::now());
            schedule.take(Instant::now()).unwrap().trip
        });
        let waits = |trip: &Trip| trip.hold.as_ref().is_some_and(|it| it.has_changed().is_ok());
        assert_eq!([waits(&first), waits(&second)], [true, false]);
        drop(hold);
        assert!(!waits(&first) && schedule.hold(&other).is_none() && schedule.holds.is_empty());
    }

    #[test]
    fn returns_go_first_and_every_class_gets_its_share() {
        let mut schedule = Schedule::new(Size::Fixed(1), 1 << 30);
        for (class, n) in
            Class::ALL.into_iter().rev().flat_map(|class| (0..100).map(move |n| (class, n)))
        {
            hand_in(&mut schedule, class, &format!("{class:?}{n}"), None);
        }
        let served: Vec<_> = (0..68).map(|_| serve(&mut schedule).unwrap().trip.class).collect();
        assert_eq!(served[..16], [Class::Return; 16]);
        assert_eq!(
            Class::ALL.map(|class| served.iter().filter(|&&c| c == class).count()),
            [32, 16, 16, 2, 2]
        );
    }

    #[test]
    fn a_class_that_fills_its_window_or_its_bytes_leaves_room_for_the_others() {
        let mut schedule = Schedule::new(Size::Fixed(2), 8 * 2100);
        let overflows = ["a", "b", "c", "d", "e"].map(|body| {
            assert_eq!(hand_in(&mut schedule, Class::Pillar, body, None).0, Admitted::Queued);
            schedule.is_overflow(&name_of(body.as_bytes()))
        });
        assert_eq!(overflows[3..], [false, true]);
        assert_eq!(std::iter::from_fn(|| schedule.take(Instant::now())).count(), 2);
        assert_eq!(hand_in(&mut schedule, Class::Return, "r", None).0, Admitted::Queued);
        assert_eq!(serve(&mut schedule).unwrap().trip.class, Class::Return);
    }

    #[test]
    fn a_full_class_turns_away_only_large_sign_ins_and_the_spool_stays_bounded() {
        let mut schedule = Schedule::new(Size::Fixed(1), 8000);
        let admitted = [10, 5000, 1000]
            .map(|size| hand_in(&mut schedule, Class::SignIn, &"s".repeat(size), None).0);
        assert_eq!(admitted, [Admitted::Queued, Admitted::Full, Admitted::Queued]);
        for n in 0..20 {
            hand_in(&mut schedule, Class::Return, &format!("{n:976}"), None);
        }
        assert_eq!((schedule.returns(), schedule.backlog.take(Instant::now()).len()), (20, 8));
    }

    #[test]
    fn only_a_return_outlives_its_minion() {
        let mut schedule = Schedule::new(Size::Fixed(1), 1 << 20);
        for class in Class::ALL {
            drop(hand_in(&mut schedule, class, &format!("{class:?}"), None));
            assert_eq!(
                schedule.leave(&name_of(format!("{class:?}").as_bytes())),
                class != Class::Return
            );
        }
        assert_eq!(serve(&mut schedule).unwrap().trip.class, Class::Return);
        assert_eq!(schedule.load(), (0, 0));
    }

    #[test]
    fn a_resend_takes_the_place_in_the_spool_of_a_copy_that_got_no_reply() {
        let mut schedule = Schedule::new(Size::Fixed(1), 1 << 20);
        hand_in(&mut schedule, Class::Return, "old nonce", Some([1; 32]));
        let taken = schedule.take(Instant::now()).unwrap();
        let saved = schedule.backlog.take(Instant::now());
        hand_in(&mut schedule, Class::Return, "new nonce", Some([1; 32]));
        assert!(matches!(schedule.land(&taken.trip, false, Instant::now()), TripEnd::Retried));
        let changes = schedule.backlog.take(Instant::now());
        assert!(changes.keys().eq(saved.keys()));
        let kept = changes[&0].as_ref().unwrap();
        assert_eq!((kept.tries, &kept.body[..]), (1, &b"new nonce"[..]));
        assert_eq!(*serve(&mut schedule).unwrap().body, b"new nonce");
        assert_eq!(schedule.load(), (0, 0));
    }

    #[test]
    fn a_late_resend_is_sent_on_and_either_reply_ends_it() {
        for (class, first_is_lost) in
            Class::ALL.into_iter().flat_map(|it| [(it, true), (it, false)])
        {
            let (mut schedule, now) = (Schedule::new(Size::Fixed(1), 1 << 20), Instant::now());
            let _waiting = hand_in(&mut schedule, class, "same bytes", None);
            let first = schedule.take(now - RESEND_AFTER).unwrap();
            assert_eq!(hand_in(&mut schedule, class, "same bytes", None).0, Admitted::Queued);
            let second = schedule.take(now).unwrap();
            let (lost, answered) = if first_is_lost { (first, second) } else { (second, first) };
            let landed = schedule.land(&answered.trip, true, now);
            assert!(matches!(landed, TripEnd::Ended(waiters) if waiters.len() == 2));
            assert!(matches!(schedule.land(&lost.trip, false, now), TripEnd::Superseded));
            assert!(schedule.load() == (0, 0) && schedule.backlog.is_empty());
        }
    }

    #[test]
    fn resends_reach_the_master_once() {
        let mut schedule = Schedule::new(Size::Fixed(9), 1 << 20);
        let _first = hand_in(&mut schedule, Class::Pillar, "same bytes", None);
        let taken = schedule.take(Instant::now()).unwrap();
        assert_eq!(hand_in(&mut schedule, Class::Pillar, "same bytes", None).0, Admitted::Merged);
        assert_eq!(schedule.finish(&taken.trip.name).len(), 2);
        hand_in(&mut schedule, Class::Return, "old nonce", Some([1; 32]));
        assert_eq!(
            hand_in(&mut schedule, Class::Return, "new nonce", Some([1; 32])).0,
            Admitted::Merged
        );
        assert_eq!(*serve(&mut schedule).unwrap().body, b"new nonce");
        assert!(serve(&mut schedule).is_none() && schedule.unsent_returns.is_empty());
    }
}

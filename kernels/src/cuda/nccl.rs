//! NCCL's non-blocking communicators. A call only starts its work, and [`Communicator::is_ready`] says when it is done.
//!
//! cudarc's loader doesn't look for `libnccl.so.2`, which is the only name that most machines have. So the few functions
//! are looked up here.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::ptr::{null, null_mut};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use cudarc::driver::sys::CUstream;
use cudarc::nccl::sys::{ncclComm, ncclComm_t, ncclDataType_t, ncclUniqueId};

use super::driver::{Context, Handle, Stream};
use super::libraries::{self, Version};
use crate::Error;

/// 2.19 is the first in which one thread can abort a call that another thread started.
const OLDEST_VERSION: c_int = 21_900;

/// A number and not an enum, since newer versions add values.
type Status = c_int;
const SUCCESS: Status = 0;
const IN_PROGRESS: Status = 7;

/// `ncclConfig_t` as [`OLDEST_VERSION`] has it. Newer ones fill in the fields that they have added.
#[repr(C)]
struct Config {
    size: usize,
    magic: c_uint,
    version: c_int,
    blocking: c_int,
    block_counts: [c_int; 3],
    network: *const c_char,
    split_share: c_int,
}

impl Config {
    fn non_blocking() -> Self {
        const UNSET: c_int = c_int::MIN;
        Self {
            size: size_of::<Self>(),
            magic: 0xcafe_beef,
            version: OLDEST_VERSION,
            blocking: 0,
            block_counts: [UNSET; 3],
            network: null(),
            split_share: UNSET,
        }
    }
}

type PeerCall = unsafe extern "C" fn(u64, usize, ncclDataType_t, c_int, ncclComm_t, CUstream) -> Status;

/// Device addresses are passed as the 64-bit numbers that they are.
struct Functions {
    version: unsafe extern "C" fn(*mut c_int) -> Status,
    describe: unsafe extern "C" fn(Status) -> *const c_char,
    unique_id: unsafe extern "C" fn(*mut ncclUniqueId) -> Status,
    init: unsafe extern "C" fn(*mut ncclComm_t, c_int, ncclUniqueId, c_int, *mut Config) -> Status,
    abort: unsafe extern "C" fn(ncclComm_t) -> Status,
    state: unsafe extern "C" fn(ncclComm_t, *mut Status) -> Status,
    all_gather: unsafe extern "C" fn(u64, u64, usize, ncclDataType_t, ncclComm_t, CUstream) -> Status,
    broadcast: unsafe extern "C" fn(u64, u64, usize, ncclDataType_t, c_int, ncclComm_t, CUstream) -> Status,
    send: PeerCall,
    receive: PeerCall,
    group_start: unsafe extern "C" fn() -> Status,
    group_end: unsafe extern "C" fn() -> Status,
}

fn missing() -> Error {
    let wheel = format!("nvidia-nccl-cu{}", libraries::driver().map_or(13, |driver| driver.major));
    libraries::missing("NCCL 2.19 or later (libnccl.so.2), which a stage with several GPUs needs,", "libnccl2", &wheel)
}

fn functions() -> Result<&'static Functions, Error> {
    static FOUND: OnceLock<Option<Functions>> = OnceLock::new();
    let find = || {
        let library = libraries::open(&["libnccl.so.2", "libnccl.so"])?;
        // SAFETY: these are the signatures in nccl.h, and the library is never unloaded.
        unsafe {
            Some(Functions {
                version: *library.get("ncclGetVersion").ok()?,
                describe: *library.get("ncclGetErrorString").ok()?,
                unique_id: *library.get("ncclGetUniqueId").ok()?,
                init: *library.get("ncclCommInitRankConfig").ok()?,
                abort: *library.get("ncclCommAbort").ok()?,
                state: *library.get("ncclCommGetAsyncError").ok()?,
                all_gather: *library.get("ncclAllGather").ok()?,
                broadcast: *library.get("ncclBroadcast").ok()?,
                send: *library.get("ncclSend").ok()?,
                receive: *library.get("ncclRecv").ok()?,
                group_start: *library.get("ncclGroupStart").ok()?,
                group_end: *library.get("ncclGroupEnd").ok()?,
            })
        }
    };
    FOUND.get_or_init(find).as_ref().ok_or_else(missing)
}

impl Functions {
    fn check(&self, status: Status, doing: &str) -> Result<(), Error> {
        if matches!(status, SUCCESS | IN_PROGRESS) {
            return Ok(());
        }
        // SAFETY: it gives a constant string for any number.
        let what = unsafe { CStr::from_ptr((self.describe)(status)) }.to_string_lossy();
        Err(Error::Failed(format!("NCCL failed while {doing}: {what}; NCCL_DEBUG=WARN shows more")))
    }
}

/// Its version, if that is new enough.
pub fn nccl() -> Result<Version, Error> {
    let functions = functions()?;
    let mut number = 0;
    // SAFETY: the pointer is to a local.
    functions.check(unsafe { (functions.version)(&mut number) }, "reading its version")?;
    if number < OLDEST_VERSION {
        return Err(missing());
    }
    Ok(Version { major: number as u32 / 10_000, minor: number as u32 % 10_000 / 100 })
}

/// What the ranks of a new group find each other by.
pub fn unique_id() -> Result<ncclUniqueId, Error> {
    nccl()?;
    let functions = functions()?;
    let mut id = ncclUniqueId { internal: [0; _] };
    // SAFETY: the pointer is to a local.
    functions.check(unsafe { (functions.unique_id)(&mut id) }, "naming a group of GPUs")?;
    Ok(id)
}

/// An exchange of F32 values. None of them adds, since NCCL's order of addition depends on the size.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Collective {
    /// Every rank gets the first one's `count` values.
    Broadcast { values: u64, count: usize },
    /// `to` gets every rank's `count` values, in rank order. `from` may be this rank's own place in it.
    AllGather { from: u64, to: u64, count: usize },
    /// `from` has `count` values for each rank, and `to` gets `count` from each, both in rank order.
    AllToAll { from: u64, to: u64, count: usize },
}

struct Slot {
    /// Null until it joins, and once it is aborted.
    handle: Handle<ncclComm>,
    is_aborted: bool,
}

/// One rank's communicator. Its owner must abort it.
pub struct Communicator {
    context: Arc<Context>,
    rank: usize,
    size: usize,
    functions: &'static Functions,
    /// NCCL allows one thread at a time, and the thread that aborts is not the one that works.
    slot: Mutex<Slot>,
}

impl Communicator {
    pub fn new(context: &Arc<Context>, rank: usize, size: usize) -> Result<Self, Error> {
        let slot = Mutex::new(Slot { handle: Handle(null_mut()), is_aborted: false });
        Ok(Self { context: context.clone(), rank, size, functions: functions()?, slot })
    }

    fn enter(&self) -> Result<MutexGuard<'_, Slot>, Error> {
        self.context.enter()?;
        let slot = self.slot.lock().unwrap_or_else(PoisonError::into_inner);
        if slot.is_aborted { Err(Error::Failed("the GPUs' links were closed".into())) } else { Ok(slot) }
    }

    pub fn start_joining(&self, id: ncclUniqueId) -> Result<(), Error> {
        let mut slot = self.enter()?;
        let mut config = Config::non_blocking();
        let size = self.size as c_int;
        let rank = self.rank as c_int;
        // SAFETY: the slot is locked, and NCCL copies the configuration.
        let status = unsafe { (self.functions.init)(&mut slot.handle.0, size, id, rank, &mut config) };
        self.functions.check(status, "linking the GPUs")
    }

    /// Nothing else may be put on `stream` until this [`is_ready`](Self::is_ready).
    pub fn start(&self, stream: &Stream, collective: Collective) -> Result<(), Error> {
        let slot = self.enter()?;
        let functions = self.functions;
        let float = ncclDataType_t::ncclFloat32;
        let handle = slot.handle.0;
        let stream = stream.handle.0;
        let check = |status| functions.check(status, "exchanging rows between GPUs");
        // SAFETY: the communicator is locked and the stream is owned. Device addresses are the device's to check.
        unsafe {
            match collective {
                Collective::Broadcast { values, count } => {
                    check((functions.broadcast)(values, values, count, float, 0, handle, stream))
                }
                Collective::AllGather { from, to, count } => {
                    check((functions.all_gather)(from, to, count, float, handle, stream))
                }
                Collective::AllToAll { from, to, count } => {
                    check((functions.group_start)())?;
                    let listed = (0..self.size).try_for_each(|peer| {
                        let offset = (peer * count * size_of::<f32>()) as u64;
                        check((functions.send)(from + offset, count, float, peer as c_int, handle, stream))?;
                        check((functions.receive)(to + offset, count, float, peer as c_int, handle, stream))
                    });
                    listed.and(check((functions.group_end)()))
                }
            }
        }
    }

    /// Whether it has joined, and put its last collective on the stream. Faults of earlier ones also show here.
    pub fn is_ready(&self) -> Result<bool, Error> {
        let slot = self.enter()?;
        let mut state = SUCCESS;
        // SAFETY: the communicator is locked, and the pointer is to a local.
        let status = unsafe { (self.functions.state)(slot.handle.0, &mut state) };
        self.functions.check(status, "checking the GPUs' links")?;
        self.functions.check(state, "linking the GPUs or exchanging their rows")?;
        Ok(state == SUCCESS)
    }

    /// Ends this rank's kernels, but not its peers'. The last rank's call frees the whole group, and for that it waits
    /// until every rank's graphs have been destroyed.
    pub fn abort(&self) {
        let mut slot = self.slot.lock().unwrap_or_else(PoisonError::into_inner);
        let handle = std::mem::replace(&mut *slot, Slot { handle: Handle(null_mut()), is_aborted: true }).handle;
        drop(slot);
        if !handle.0.is_null() {
            _ = self.context.enter();
            // SAFETY: nothing else has the handle any more.
            unsafe { (self.functions.abort)(handle.0) };
        }
    }
}

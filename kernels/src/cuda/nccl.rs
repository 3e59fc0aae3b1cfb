//! The exchange of rows among the cards that shard one stage.
//!
//! cudarc's loader doesn't look for `libnccl.so.2`, which is the only name that most machines have. So the types are
//! cudarc's, and the few functions are looked up here.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::CUstream;
use cudarc::nccl::sys::{ncclComm, ncclComm_t, ncclDataType_t, ncclResult_t};

use super::arguments::Ptr;
use super::driver::{Handle, Stream};
use super::libraries::{self, Card, Version};
use crate::Error;

/// Device addresses are passed as the 64-bit numbers that they are.
struct Functions {
    version: unsafe extern "C" fn(*mut c_int) -> ncclResult_t,
    init_all: unsafe extern "C" fn(*mut ncclComm_t, c_int, *const c_int) -> ncclResult_t,
    abort: unsafe extern "C" fn(ncclComm_t) -> ncclResult_t,
    fault: unsafe extern "C" fn(ncclComm_t, *mut ncclResult_t) -> ncclResult_t,
    all_gather: unsafe extern "C" fn(u64, u64, usize, ncclDataType_t, ncclComm_t, CUstream) -> ncclResult_t,
    broadcast: unsafe extern "C" fn(u64, u64, usize, ncclDataType_t, c_int, ncclComm_t, CUstream) -> ncclResult_t,
}

fn functions() -> Result<&'static Functions, Error> {
    static FOUND: OnceLock<Option<Functions>> = OnceLock::new();
    let find = || {
        let library = libraries::open(&["libnccl.so.2", "libnccl.so"])?;
        // SAFETY: these are the signatures in nccl.h, and the library is never unloaded.
        unsafe {
            Some(Functions {
                version: *library.get("ncclGetVersion").ok()?,
                init_all: *library.get("ncclCommInitAll").ok()?,
                abort: *library.get("ncclCommAbort").ok()?,
                fault: *library.get("ncclCommGetAsyncError").ok()?,
                all_gather: *library.get("ncclAllGather").ok()?,
                broadcast: *library.get("ncclBroadcast").ok()?,
            })
        }
    };
    FOUND.get_or_init(find).as_ref().ok_or_else(|| {
        let wheel = format!("nvidia-nccl-cu{}", libraries::driver().map_or(13, |driver| driver.major));
        libraries::missing("NCCL (libnccl.so.2), which a stage with several GPUs needs,", "libnccl2", &wheel)
    })
}

fn check(status: ncclResult_t, doing: &str) -> Result<(), Error> {
    match status {
        ncclResult_t::ncclSuccess => Ok(()),
        _ => Err(Error::Failed(format!("{status:?} while {doing}; NCCL_DEBUG=WARN shows more"))),
    }
}

pub fn nccl() -> Result<Version, Error> {
    let mut number = 0;
    // SAFETY: the pointer is to a local.
    check(unsafe { (functions()?.version)(&mut number) }, "reading NCCL's version")?;
    Ok(Version { major: number as u32 / 10_000, minor: number as u32 % 10_000 / 100 })
}

/// One card's end of a group.
pub struct Member {
    pub size: usize,
    handle: Handle<ncclComm>,
    functions: &'static Functions,
    /// Set when any member fails or goes. The others' kernels would wait for it for ever.
    ended: Arc<OnceLock<String>>,
}

impl Member {
    pub fn group(cards: &[Card]) -> Result<Vec<Self>, Error> {
        let (functions, size, ended) = (functions()?, cards.len(), Arc::new(OnceLock::new()));
        let (mut handles, indices): (Vec<_>, Vec<_>) =
            cards.iter().map(|card| (null_mut(), card.index as c_int)).unzip();
        // SAFETY: both lists have `size` entries.
        let status = unsafe { (functions.init_all)(handles.as_mut_ptr(), size as c_int, indices.as_ptr()) };
        check(status, "linking the GPUs")?;
        Ok(handles
            .into_iter()
            .map(|handle| Self { size, handle: Handle(handle), functions, ended: ended.clone() })
            .collect())
    }

    /// `to` gets every member's `count` values, in rank order.
    pub fn gather(&self, stream: &Stream, from: Ptr<f32>, to: Ptr<f32>, count: usize) -> Result<(), Error> {
        let (function, float) = (self.functions.all_gather, ncclDataType_t::ncclFloat32);
        stream.context.enter()?;
        // SAFETY: the communicator and the stream are owned, and only this thread uses them.
        check(unsafe { function(from.0, to.0, count, float, self.handle.0, stream.handle.0) }, "gathering shards")
    }

    pub fn broadcast(&self, stream: &Stream, values: Ptr<f32>, count: usize) -> Result<(), Error> {
        let (function, float) = (self.functions.broadcast, ncclDataType_t::ncclFloat32);
        stream.context.enter()?;
        // SAFETY: as above.
        check(unsafe { function(values.0, values.0, count, float, 0, self.handle.0, stream.handle.0) }, "sharing rows")
    }

    pub fn check(&self) -> Result<(), Error> {
        if let Some(reason) = self.ended.get() {
            return Err(Error::Failed(reason.clone()));
        }
        let mut fault = ncclResult_t::ncclSuccess;
        // SAFETY: as above, and the pointer is to a local.
        check(unsafe { (self.functions.fault)(self.handle.0, &mut fault) }, "checking the GPUs' links")?;
        check(fault, "exchanging rows between GPUs")
    }

    pub fn end(&self, reason: &str) {
        self.ended.get_or_init(|| reason.into());
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.end("another shard of this stage stopped");
        // SAFETY: the communicator is owned and not used again. Aborting also ends kernels that wait for a peer.
        unsafe { (self.functions.abort)(self.handle.0) };
    }
}

//! Streams the records of some files through the thread pool. One thread reads, the pool converts, and the calling
//! thread takes the results in order.

use std::ops::ControlFlow;
use std::sync::mpsc::{SyncSender, sync_channel};

use indicatif::ProgressBar;
use rayon::prelude::*;

use super::read::{Content, DataFile, Record};
use crate::error::Result;
use crate::logging;

/// The reader sends a batch on as soon as it reaches either of these sizes.
const BATCH_ROWS_PER_THREAD: usize = 256;
const BATCH_BYTES_PER_THREAD: usize = 1 << 20;

/// Each record comes with the index of its file.
type Batch = Vec<(usize, Record)>;

/// `convert` gets the index of a record's file too. If it fails, the error is that of the first bad row.
pub fn for_each_record<T: Send>(
    data_files: &[DataFile],
    convert: impl Fn(usize, Content) -> Result<T, String> + Sync,
    mut take: impl FnMut(T) -> Result<()>,
) -> Result<()> {
    let bar = logging::progress_bar(1, "{msg} {wide_bar} {percent}% {eta}");
    let convert = |(index, record): (usize, Record)| {
        convert(index, record.content).map_err(|problem| data_files[index].error(record.location, problem))
    };
    std::thread::scope(|scope| {
        let (sender, batches) = sync_channel::<Batch>(0);
        let reader = scope.spawn(move || read_batches(data_files, &sender, &bar));
        for batch in batches {
            let results: Vec<_> = batch.into_par_iter().map(convert).collect();
            for result in results {
                take(result?)?;
            }
        }
        reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Sends the files' records in batches. Stops early, with no error of its own, when the receiver has gone.
fn read_batches(data_files: &[DataFile], sender: &SyncSender<Batch>, bar: &ProgressBar) -> Result<()> {
    let threads = rayon::current_num_threads();
    let mut batch = Batch::new();
    let mut bytes = 0;
    let mut flow = ControlFlow::Continue(());
    let mut result = Ok(());
    for (index, data_file) in data_files.iter().enumerate() {
        bar.reset();
        bar.set_message(logging::printable(data_file.path.display()));
        result = data_file.read(bar, &mut |record| {
            bytes += record.bytes;
            batch.push((index, record));
            if batch.len() >= BATCH_ROWS_PER_THREAD * threads || bytes >= BATCH_BYTES_PER_THREAD * threads {
                bytes = 0;
                if sender.send(std::mem::take(&mut batch)).is_err() {
                    flow = ControlFlow::Break(());
                }
            }
            flow
        });
        if result.is_err() || flow.is_break() {
            break;
        }
    }
    // This is sent even after an error, since one of these earlier records may be the first bad row.
    sender.send(batch).ok();
    result
}

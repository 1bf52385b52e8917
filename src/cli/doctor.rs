//! `meshtune doctor`: reports a job's libraries and devices, and checks the collectives and kernels on them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;
use std::time::Instant;

use tch::{Device, Kind, Tensor};

use super::{print, under_launcher};
use crate::comm::{self, Binding, Group, PIPELINE_GROUP, Pending, World, nccl, network, watchdog};
use crate::config::{Config, KernelChoice};
use crate::device::gpu::GpuInfo;
use crate::device::offload::HostPool;
use crate::device::{self, Stopwatch, TensorExt, driver, libraries, memory, nvrtc};
use crate::error::{Error, Result};
use crate::ops::Kernels;
use crate::ops::cases::{self, Inputs};

/// The number of fp32 values in a timed collective, which is enough to reach a link's full bandwidth.
const GPU_ELEMENTS: usize = 1 << 25;
const CPU_ELEMENTS: usize = 1 << 22;
const TIMED_CALLS: usize = 5;

const KEYS: [&str; 3] = ["train.device", "parallel.backend", "parallel.timeout"];

fn settings(overrides: &[String]) -> Result<Config> {
    match overrides.iter().find(|given| !KEYS.iter().any(|key| given.starts_with(&format!("{key}=")))) {
        Some(other) => Err(Error::config(other, format!("doctor takes only {}", KEYS.join(", ")))),
        None => Config::from_table(toml::toml!(model.path = "unused"), overrides),
    }
}

pub fn run(overrides: &[String]) -> Result<()> {
    // SAFETY: this is the start of the program, before MPI's threads and libtorch's.
    unsafe { network::capture_log() };
    under_launcher(|world| run_checks(world, overrides))
}

fn run_checks(world: &World, overrides: &[String]) -> Result<()> {
    let Config { train, parallel, .. } = world.on_all_ranks("reading the settings", || settings(overrides))?;
    watchdog::start(parallel.timeout);
    // The versions come first, as they help to explain a launch that is refused.
    print_section(world, "Versions", versions())?;
    let binding = comm::bind(world, train.device, parallel.backend)?;
    print_section(world, "Ranks", ranks(world, &binding))?;
    let mut failures = check_collectives(world, &binding)?;
    if binding.backend_name == "nccl" && world.size > 1 {
        print_section(world, "NCCL's network between nodes", networks(world, &binding))?;
    }
    failures.extend(check_kernels(world, &binding)?);
    failures.extend(check_offload(world, binding.device)?);
    world.on_all_ranks("the verdict", || {
        if failures.is_empty() {
            Ok(())
        } else {
            Err(Error::Failed(format!("these checks failed: {}", failures.join("; "))))
        }
    })?;
    world.on_rank_zero("printing the verdict", || print("All checks passed."))
}

type Table = Vec<Vec<String>>;

fn print_section(world: &World, title: &str, table: Table) -> Result<()> {
    let width = |column: usize| table.iter().filter_map(|row| row.get(column)).map(String::len).max().unwrap_or(0);
    let widths: Vec<_> = (0..table.iter().map(Vec::len).max().unwrap_or(0)).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells: Vec<_> = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        format!("  {}\n", cells.join("  ").trim_end())
    };
    world.on_rank_zero("printing", || print(format_args!("{title}\n{}", String::from_iter(table.iter().map(line)))))
}

fn cells<const N: usize>(words: [&str; N]) -> Vec<String> {
    words.map(String::from).into()
}

fn verdict(is_correct: bool) -> &'static str {
    if is_correct { "ok" } else { "WRONG" }
}

fn versions() -> Table {
    let mpi = mpi::environment::library_version().unwrap_or_default();
    let (major, minor, patch) = hdf5::library_version();
    let driver = match driver::version() {
        Ok(version) => format!("for CUDA {version}"),
        Err(cause) if driver::is_present() => format!("none: {cause}"),
        Err(_) => "none".into(),
    };
    let nccl = nccl::library().map(|(version, file)| format!("{version} ({})", file.display()));
    let nvrtc = nvrtc::Compiler::find().map(|found| {
        let (major, minor) = found.version;
        format!("{major}.{minor} ({})", found.library.display())
    });
    vec![
        cells(["meshtune", env!("CARGO_PKG_VERSION")]),
        cells(["PyTorch", &libraries::torch_version()]),
        cells(["MPI", mpi.split([',', '\n', '\0']).next().unwrap_or_default()]),
        cells(["HDF5", &format!("{major}.{minor}.{patch}")]),
        cells(["CUDA", &driver::torch_cuda_version().map_or("none".into(), |version| version.to_string())]),
        cells(["NCCL", nccl.as_deref().unwrap_or("none")]),
        cells(["NVRTC", &nvrtc.unwrap_or_else(|cause| format!("none: {cause}"))]),
        cells(["NVIDIA driver", &driver]),
    ]
}

fn ranks(world: &World, binding: &Binding) -> Table {
    let gpu = GpuInfo::of(binding.device);
    let own = vec![
        world.rank.to_string(),
        binding.host.clone(),
        tch::get_num_threads().to_string(),
        device::name(binding.device),
        format!("{:.1} GiB", memory::capacity_bytes(binding.device) as f64 / f64::from(1 << 30)),
        binding.ranks_on_device.to_string(),
        gpu.as_ref().map_or("-", |gpu| &gpu.uuid).into(),
        gpu.as_ref().map_or("-", |gpu| &gpu.bus_id).into(),
    ];
    let heading = cells(["rank", "host", "threads", "device", "memory", "ranks on it", "UUID", "bus id"]);
    [heading].into_iter().chain(world.gather("listing the ranks", own)).collect()
}

/// Lists each network with the hosts that use it. Call it once NCCL has connected.
fn networks(world: &World, binding: &Binding) -> Table {
    let warnings = world.gather("collecting NCCL's warnings", network::warnings());
    for warning in BTreeSet::from_iter(warnings.into_iter().flatten()) {
        log::warn!("{warning}");
    }
    let mut hosts_by_network = BTreeMap::<_, BTreeSet<String>>::new();
    for (network, host) in world.gather("listing the networks", (network::chosen(), binding.host.clone())) {
        hosts_by_network.entry(network).or_default().insert(host);
    }
    if hosts_by_network.keys().flatten().any(network::Network::is_tcp) {
        log::warn!(
            "between nodes NCCL uses plain TCP, which is slow. If they have Slingshot, EFA or InfiniBand, see \
             \"Between nodes\" in docs/gpu.md"
        );
    }
    let mut table = Table::new();
    for (network, hosts) in hosts_by_network {
        let name = network.map_or_else(|cause| format!("unknown: {cause}"), |network| network.to_string());
        table.push(vec![name, format!("on {}", Vec::from_iter(hosts).join(", "))]);
    }
    table
}

/// A collective whose values are checked, and which is then timed.
struct Collective<'a> {
    name: &'static str,
    /// Starts the call on a buffer that holds this rank's input, and that gets the result.
    start: &'a dyn Fn(&Tensor) -> Pending,
    expected: Tensor,
    /// The elements of the buffer that the call defines.
    defined: Range<usize>,
    /// The bytes that cross each rank's link, for each byte of the buffer. It turns a time into the bus bandwidth,
    /// which can be compared between jobs of any size.
    bus_factor: f64,
}

/// Returns the names of the checks that failed on any rank.
fn check_collectives(world: &World, binding: &Binding) -> Result<Vec<String>> {
    let title = format!("Collectives over {}", binding.backend_name);
    if world.size == 1 {
        print_section(world, &title, vec![cells(["none with one rank; start several with mpirun or srun"])])?;
        return Ok(Vec::new());
    }
    let World { rank, size, .. } = *world;
    let device = binding.device;
    let members = Vec::from_iter(0..size);
    // It connects as a pipeline group does, since sends and receives are checked too.
    let group = Group::new(binding.backend, PIPELINE_GROUP, &members, rank, Rc::new(Stopwatch::new(device)))?;
    let part = if device.is_cuda() { GPU_ELEMENTS } else { CPU_ELEMENTS } / size;
    let whole = 0..part * size;
    let own = part * rank..part * (rank + 1);

    // The inputs are small whole numbers, which sum exactly, and they differ by position and by rank.
    let positions = Tensor::arange(whole.end as i64, (Kind::Int64, device));
    let pattern = positions.remainder(251).fp32();
    let input_of = |rank: usize| &pattern + rank as f64;
    let sum = &pattern * size as f64 + (size * (size - 1) / 2) as f64;
    let owners = positions.floor_divide_scalar(part as i64);
    let next = (rank + 1) % size;
    let previous = (rank + size - 1) % size;
    let sent = input_of(rank);
    let others = (size - 1) as f64 / size as f64;
    let equal_counts = vec![part; size];
    let collectives = [
        Collective {
            name: "all-reduce",
            start: &|buffer| group.all_reduce(buffer),
            expected: sum.shallow_clone(),
            defined: whole.clone(),
            bus_factor: 2.0 * others,
        },
        Collective {
            name: "reduce-scatter",
            start: &|buffer| group.reduce_scatter(buffer),
            expected: sum,
            defined: own.clone(),
            bus_factor: others,
        },
        Collective {
            name: "all-gather",
            start: &|buffer| group.all_gather(buffer),
            expected: &pattern + &owners,
            defined: whole.clone(),
            bus_factor: others,
        },
        Collective {
            name: "send and receive",
            start: &|buffer| {
                group.exchange(
                    &[comm::Message { peer: next, tensor: sent.shallow_clone() }],
                    &[comm::Message { peer: previous, tensor: buffer.shallow_clone() }],
                )
            },
            expected: input_of(previous),
            defined: whole.clone(),
            bus_factor: 1.0,
        },
        Collective {
            name: "all-to-all",
            start: &|buffer| group.all_to_all(&sent, &equal_counts, buffer, &equal_counts),
            expected: pattern.rows(own).repeat([size as i64]) + &owners,
            defined: whole.clone(),
            bus_factor: others,
        },
    ];
    // This runs before the even all-to-all has connected every pair, so that connecting only some is checked too.
    let uneven_is_correct = on_every_rank(world, uneven_all_to_all_is_correct(&group, device));
    let bytes = (size_of::<f32>() * whole.len()) as f64;
    let mut table = vec![cells(["call", "values", "size", "time", "bus bandwidth"])];
    let mut failures = Vec::new();
    for Collective { name, start, expected, defined, bus_factor } in collectives {
        let buffer = input_of(rank);
        start(&buffer).wait();
        let is_correct = on_every_rank(world, buffer.rows(defined.clone()).equal(&expected.rows(defined)));
        let own_seconds = seconds_per_call(device, || start(&buffer).wait());
        let seconds = world.all_gather("comparing times", own_seconds).into_iter().fold(0.0, f64::max);
        table.push(cells([
            name,
            verdict(is_correct),
            &format!("{:.0} MB", bytes / 1e6),
            &format!("{:.2} ms", seconds * 1e3),
            &format!("{:.2} GB/s", bytes * bus_factor / seconds / 1e9),
        ]));
        if !is_correct {
            failures.push(name.to_string());
        }
    }
    const UNEVEN: &str = "uneven all-to-all";
    table.push(cells([UNEVEN, verdict(uneven_is_correct), "-", "-", "-"]));
    if !uneven_is_correct {
        failures.push(UNEVEN.to_string());
    }
    print_section(world, &title, table)?;
    Ok(failures)
}

/// Makes several small all-to-alls, in which the count for each pair of ranks goes through 0 to 3 rows. In the first,
/// the last rank sends and receives nothing.
fn uneven_all_to_all_is_correct(group: &Group, device: Device) -> bool {
    let rank = group.index;
    let mut is_correct = true;
    for round in 0..5 {
        let is_idle = |rank: usize| round == 0 && rank == group.size - 1;
        let count = |from: usize, to: usize| if is_idle(from) || is_idle(to) { 0 } else { (from + 2 * to + round) % 4 };
        // Each row holds its sender, its receiver and its position, so that any misplaced one shows.
        let rows = |from: usize, to: usize| (0..count(from, to)).flat_map(move |row| [from, to, row]);
        let to_tensor = |values: Vec<usize>| {
            let values: Vec<_> = values.into_iter().map(|value| value as i32).collect();
            Tensor::from_slice(&values).view([values.len() as i64 / 3, 3]).to_device(device)
        };
        let send = to_tensor((0..group.size).flat_map(|to| rows(rank, to)).collect());
        let expected = to_tensor((0..group.size).flat_map(|from| rows(from, rank)).collect());
        let send_counts: Vec<_> = (0..group.size).map(|to| count(rank, to)).collect();
        let receive_counts: Vec<_> = (0..group.size).map(|from| count(from, rank)).collect();
        let receive = expected.full_like(-1);
        group.all_to_all(&send, &send_counts, &receive, &receive_counts).wait();
        is_correct &= receive.equal(&expected);
    }
    is_correct
}

fn on_every_rank(world: &World, is_correct: bool) -> bool {
    !world.all_gather("comparing values", is_correct).contains(&false)
}

fn seconds_per_call(device: Device, call: impl Fn()) -> f64 {
    let start = Instant::now();
    for _ in 0..TIMED_CALLS {
        call();
    }
    device::synchronize(device);
    start.elapsed().as_secs_f64() / TIMED_CALLS as f64
}

/// Checks and times the copies of `train.recompute = "offload"`. Returns the check's name if it failed on any rank.
fn check_offload(world: &World, device: Device) -> Result<Option<String>> {
    const NAME: &str = "to host memory and back";
    let pool = HostPool::new(device);
    // The odd length leaves the pool's last chunk partly filled.
    let elements = if device.is_cuda() { GPU_ELEMENTS } else { CPU_ELEMENTS } + 1;
    let values = Tensor::arange(elements as i64, (Kind::Int, device));
    let round_trip = || {
        let (offloaded, copying) = pool.offload(&(&values + 1));
        // A copy that has not finished by now would read these zeros.
        drop(copying.wait().zero_());
        offloaded.fetch().wait()
    };
    let is_correct = on_every_rank(world, (round_trip() - 1).equal(&values));
    let own_seconds = seconds_per_call(device, || drop(round_trip()));
    let seconds = world.all_gather("comparing times", own_seconds).into_iter().fold(0.0, f64::max);
    let speed = format!("{:.2} GB/s", (2 * size_of::<i32>() * elements) as f64 / seconds / 1e9);
    print_section(world, "Offloaded activations", vec![cells([NAME, verdict(is_correct), &speed])])?;
    Ok((!is_correct).then(|| NAME.into()))
}

/// Returns the names of the checks that failed on any rank.
fn check_kernels(world: &World, binding: &Binding) -> Result<Vec<String>> {
    let device = binding.device;
    let kernels = world.on_all_ranks("building the kernels", || Kernels::new(KernelChoice::Fused, device))?;
    let mut table = vec![cells(["precision", "result", "cases", "largest error"])];
    let mut failures = Vec::new();
    for (precision, kind) in [("fp32", Kind::Float), ("bf16", Kind::BFloat16), ("fp16", Kind::Half)] {
        if kind == Kind::BFloat16 && device.is_cuda() && !binding.has_bf16 {
            table.push(cells([precision, "not on this GPU"]));
            continue;
        }
        let outcomes =
            world.on_all_ranks("checking the kernels", || Ok(cases::check(&kernels, Inputs { kind, device })))?;
        let failed = outcomes.iter().filter(|outcome| !outcome.passed);
        let own: Vec<_> = failed.map(|outcome| format!("{} (off by {:.1e})", outcome.name, outcome.error)).collect();
        let failed_by_rank = world.all_gather("comparing the kernels", own);
        let failed_rank = failed_by_rank.iter().position(|names| !names.is_empty());
        let worst = outcomes.iter().max_by(|a, b| a.error.total_cmp(&b.error)).expect("there are cases");
        table.push(cells([
            precision,
            verdict(failed_rank.is_none()),
            &outcomes.len().to_string(),
            &format!("{:.1e} in {}", worst.error, worst.name),
        ]));
        if let Some(rank) = failed_rank {
            failures.push(format!("in {precision} on rank {rank}, {}", failed_by_rank[rank].join(", ")));
        }
    }
    print_section(world, "Fused kernels against their references", table)?;
    Ok(failures)
}

//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{
    NonEmptyStringValueParser, OsStringValueParser, RangedU64ValueParser, TypedValueParser,
};
use clap::{ArgGroup, Args, Parser, Subcommand};
use nix::unistd::{Uid, User};

use super::manifest::is_allowed_name;
use crate::host_list::{HostList, MAX_HOSTS};
use crate::settings::Settings;
use crate::units::{parse_rate, parse_size, parse_time};

/// Sends files, trees, disk images and pipes to many nodes at once.
#[derive(Debug, Parser)]
#[command(name = "rcp-cast", version, after_help = AFTER_HELP)]
pub struct Cli {
    #[command(subcommand)]
    pub(super) action: Action,
}

const AFTER_HELP: &str = "\
Examples:
  rcp-cast push weights 'node[01-16]:/scratch'   starts the receivers over ssh
  rcp-cast recv /scratch                         on each node, and then:
  rcp-cast send --to 'node[01-16]' weights

Exit codes: 0 every node has verified and stored the data, 1 failure, 2 wrong usage,
3 some nodes have it and others do not, or --skip-unreadable has left something out.";

#[derive(Debug, Subcommand)]
pub enum Action {
    /// Send to nodes that run `rcp-cast recv`
    Send(SendArgs),
    /// Receive into a folder, onto a device, or to standard output
    Recv(RecvArgs),
    /// Start receivers over ssh, and send to them
    Push(PushArgs),
    /// Say which other programs this one can work with
    #[command(hide = true)]
    Protocol,
}

#[derive(Args, Debug)]
#[command(group = ArgGroup::new("recipients").required(true).multiple(true))]
pub struct SendArgs {
    /// Files, folders or block devices; - is standard input
    #[arg(required_unless_present = "exec", conflicts_with = "exec", value_name = "PATH")]
    pub paths: Vec<PathBuf>,

    /// The nodes: 'node[01-16,20]', names with commas, or @FILE
    #[arg(long, value_name = "HOSTS", group = "recipients", value_parser = HostList::parse)]
    pub to: Option<HostList>,

    /// Instead of --to: the first N receivers that come
    #[arg(long, value_name = "N", group = "recipients", value_parser = receiver_count())]
    #[arg(conflicts_with = "to", requires = "group")]
    pub receivers: Option<usize>,

    /// List what would be sent, without using the network; with --delete, also ask the nodes
    /// what they would remove
    #[arg(long, group = "recipients")]
    pub dry_run: bool,

    #[command(flatten)]
    pub group: GroupArg,
    #[command(flatten)]
    pub sending: SendOptions,
    #[command(flatten)]
    pub selection: Selection,
    #[command(flatten)]
    pub settings: Settings,
}

#[derive(Args, Debug)]
pub struct RecvArgs {
    /// The folder to receive into; - is standard output
    #[arg(required_unless_present = "device")]
    pub dir: Option<PathBuf>,

    /// Instead of DIR: overwrite this block device or disk image
    #[arg(long, value_name = "PATH", requires = "group")]
    #[arg(conflicts_with_all = ["dir", "owners", "special_files"])]
    pub device: Option<PathBuf>,

    /// With --device: write even an image that cannot work on this disk, such as qcow2 or gzip
    #[arg(long, conflicts_with = "dir")]
    pub force: bool,

    /// Take only a transfer of this name: that of its one file or folder, or what --as gives it
    #[arg(long, value_name = "NAME", value_parser = file_name())]
    pub expect: Option<OsString>,

    /// Take one transfer after another, and wait for the network whenever it is away
    #[arg(long)]
    pub keep_running: bool,

    /// With --keep-running: take transfers that have --delete
    #[arg(long, conflicts_with = "device")]
    pub allow_delete: bool,

    /// Give up if no transfer begins for this long [default: never]
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub max_wait: Option<Duration>,

    /// Started by `push` under this host name: read the key from standard input, and end when
    /// that closes
    #[arg(long, value_name = "HOST", hide = true)]
    pub pushed_as: Option<String>,

    /// The folder that the remote shell of `push` began in
    #[arg(long, value_name = "DIR", hide = true)]
    pub pushed_in: Option<PathBuf>,

    #[command(flatten)]
    pub group: GroupArg,
    #[command(flatten)]
    pub privileges: Privileges,
    #[command(flatten)]
    pub settings: Settings,
}

#[derive(Args, Debug)]
#[command(override_usage = "rcp-cast push [OPTIONS] <PATH>... <HOSTS:DIR>
       rcp-cast push [OPTIONS] --device --exec <COMMAND> <HOSTS:DEVICE>")]
pub struct PushArgs {
    /// Files, folders or block devices; with --device, - is standard input. Last comes HOSTS:DIR,
    /// the nodes and the folder on each: 'node[01-16,20]:/data' or @FILE:/data
    #[arg(required = true, value_name = "PATH")]
    pub operands: Vec<PathBuf>,

    /// DIR is a block device or disk image to overwrite
    #[arg(long, conflicts_with_all = ["owners", "special_files", "contents", "delete"])]
    pub device: bool,

    /// With --device: write even an image that cannot work on the disk, such as qcow2 or gzip
    #[arg(long, requires = "device")]
    pub force: bool,

    /// The remote shell, with its options; it is run as: COMMAND HOST SCRIPT
    #[arg(long, value_name = "COMMAND", default_value = "ssh")]
    pub rsh: String,

    /// How the remote shell starts rcp-cast, such as 'sudo /opt/rcp/rcp-cast' [default: from
    /// its PATH or the same folder as here, if it is of this version, else a copy of this one]
    #[arg(long, value_name = "COMMAND")]
    pub remote_command: Option<String>,

    /// Need only this UDP port to be open, here and on the nodes [default: 32768-61999]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    pub port: Option<u16>,

    /// List what would be sent, without using the network; with --delete, also ask the nodes
    /// what they would remove
    #[arg(long)]
    pub dry_run: bool,

    #[command(flatten)]
    pub sending: SendOptions,
    #[command(flatten)]
    pub selection: Selection,
    #[command(flatten)]
    pub privileges: Privileges,
    #[command(flatten)]
    pub settings: Settings,
}

/// Where senders and receivers find each other.
#[derive(Args, Debug)]
#[command(about = None, long_about = None)]
pub struct GroupArg {
    /// Senders and receivers meet if they name the same group [default: your user name]
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    group: Option<String>,
}

impl GroupArg {
    pub fn name(&self) -> String {
        self.group.clone().unwrap_or_else(|| {
            let user = Uid::current();
            User::from_uid(user).ok().flatten().map_or_else(|| user.to_string(), |user| user.name)
        })
    }
}

/// How a transfer is run and reported.
#[derive(Args, Clone, Copy, Debug)]
#[command(about = None, long_about = None)]
pub struct SendOptions {
    /// Send nothing unless this many receivers are ready
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = receiver_count())]
    pub min_receivers: usize,

    /// How long to wait for absent receivers before going ahead
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = parse_time)]
    pub max_wait: Duration,

    /// Send no faster than this, such as 500mbit [default: as fast as the network allows]
    #[arg(long, value_name = "RATE", value_parser = parse_rate)]
    pub max_rate: Option<u64>,

    /// Print the result as one JSON object
    #[arg(long)]
    pub json: bool,
}

/// What is sent, beyond the paths.
#[derive(Args, Debug, Default)]
#[command(about = None, long_about = None)]
pub struct Selection {
    /// Instead of PATH: send this shell command's output, and fail everywhere if it fails
    #[arg(long, value_name = "COMMAND", value_parser = NonEmptyStringValueParser::new())]
    pub exec: Option<String>,

    /// The length that standard input or the command's output must have, such as 8GiB
    #[arg(long, value_parser = parse_size)]
    pub size: Option<u64>,

    /// Give the one source another name
    #[arg(long = "as", value_name = "NAME", value_parser = file_name())]
    pub rename: Option<OsString>,

    /// Send what is in the one folder, straight into DIR
    #[arg(long, conflicts_with_all = ["rename", "exec"])]
    pub contents: bool,

    /// Once all else has arrived, remove from the sent folders what the source lacks, unless it
    /// is excluded; with --contents, that is from all of DIR
    #[arg(long, conflicts_with = "exec")]
    pub delete: bool,

    /// Send the rest if some files cannot be read; the exit code is then 3
    #[arg(long)]
    pub skip_unreadable: bool,

    /// Where a symbolic link points outside what is sent, send what it points to; the links of a
    /// root file system, and a virtualenv's interpreter, stay links
    #[arg(long, conflicts_with = "keep_links")]
    pub follow_links: bool,

    /// Send every symbolic link as it is, even if it will dangle
    #[arg(long)]
    pub keep_links: bool,

    /// Leave out what matches, such as '*.tmp' or .git; may be repeated
    #[arg(long, value_name = "GLOB")]
    pub exclude: Vec<String>,
}

/// What a receiver grants its senders beyond plain files.
#[derive(Args, Clone, Copy, Debug, Default)]
#[command(about = None, long_about = None)]
pub struct Privileges {
    /// Keep the numeric owners and groups; the receiver must be root
    #[arg(long)]
    pub owners: bool,

    /// Keep set-id bits, capabilities and other privileged attributes, and create device nodes
    #[arg(long)]
    pub special_files: bool,
}

fn file_name() -> impl TypedValueParser<Value = OsString> {
    OsStringValueParser::new().try_map(|name| {
        Some(name).filter(|name| is_allowed_name(name)).ok_or("write a file's name, without a /")
    })
}

fn receiver_count() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=MAX_HOSTS as u64)
}

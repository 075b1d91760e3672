//! `-h` fits a screen, and opens with examples. `--help` has every flag.

use clap::Command;

/// With the examples and the usage, this many fill a screen.
const MOST_IN_SHORT: usize = 12;

/// Each command has its examples as `after_help`.
pub fn examples_first(command: Command) -> Command {
    // At a width, clap would give a long flag two lines.
    command
        .term_width(0)
        .help_template("{about}{after-help}\n\n{usage-heading} {usage}\n\n{all-args}")
}

/// Leaves all but its first flags to `--help`.
pub fn short(command: Command) -> Command {
    let mut shown = 0;
    examples_first(command).mut_args(|flag| {
        shown += usize::from(!flag.is_hide_short_help_set());
        let is_hidden = flag.is_hide_short_help_set() || shown > MOST_IN_SHORT;
        flag.hide_short_help(is_hidden)
    })
}

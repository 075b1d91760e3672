//! An explanation, for a terminal.

use crate::{
    cli::{
        inspect::call_cells,
        output::{BAD, GOOD, NOTE, PLAIN, STRONG, mark, paint, table},
    },
    formats::{
        Cause,
        report::{Diagnosis, Explanation, Step},
    },
};

/// The steps, the calls, and last the cause and the fix.
pub fn of(explanation: &Explanation) -> String {
    let (style, headline) = match explanation.verdict {
        Diagnosis::Fine => (GOOD, "The credentials are fine"),
        Diagnosis::Exempt => (NOTE, "The pod is exempt"),
        Diagnosis::NoRole => (NOTE, "The pod has no role"),
        Diagnosis::NotKnown => (NOTE, "It is not known"),
        Diagnosis::Blocked => (NOTE, "Metadata was blocked"),
        Diagnosis::NeverCalled => (NOTE, "The pod never called us"),
        Diagnosis::GaveUp => (BAD, "The pod's client gave up"),
        Diagnosis::NotIntercepted => (NOTE, "The pod is not intercepted"),
        Diagnosis::Refused => (BAD, "We refused"),
        Diagnosis::StsRefused => (BAD, "STS refused"),
        Diagnosis::Unavailable => (BAD, "There are no credentials to give"),
    };
    let detail = |step: &Step| paint(PLAIN, step.detail.replace(&explanation.cause, "see below"));
    let steps = explanation
        .steps
        .iter()
        .map(|step| [mark(step.ok), paint(PLAIN, &step.name), detail(step)]);
    let mut parts = vec![
        match explanation.node.as_str() {
            "" => paint(STRONG, &explanation.pod),
            node => paint(STRONG, format_args!("{} on {node}", explanation.pod)),
        },
        table(None, steps),
    ];
    if !explanation.calls.is_empty() {
        parts.push(table(
            Some(["RECENT CALLS", "IMDS", "ROUTE", "STATUS", "OUTCOME"]),
            explanation.calls.iter().map(call_cells),
        ));
    }
    if !explanation.other_pods.is_empty() {
        let row = |(pod, verdict)| [paint(PLAIN, pod), paint(PLAIN, verdict)];
        parts.push(table(
            Some(["OTHER PODS", "VERDICT"]),
            explanation.other_pods.iter().map(row),
        ));
    }
    if !explanation.not_known.is_empty() {
        let row = |what| [paint(PLAIN, what)];
        parts.push(table(
            Some(["NOT KNOWN FROM HERE"]),
            explanation.not_known.iter().map(row),
        ));
    }
    let mut ending = format!(
        "{}: {}",
        paint(style, headline),
        paint(PLAIN, &explanation.cause)
    );
    if let Some(fix) = &explanation.fix {
        ending += &format!(
            "\n{}: {}",
            paint(
                STRONG,
                if explanation.verdict == Diagnosis::Fine
                    && explanation.code != Cause::RenewalFailing
                {
                    "Note"
                } else {
                    "Fix"
                }
            ),
            paint(PLAIN, fix)
        );
    }
    parts.push(ending);
    parts.extend(
        explanation
            .trust_policy
            .as_ref()
            .map(|policy| format!("{policy:#}")),
    );
    parts.join("\n\n")
}

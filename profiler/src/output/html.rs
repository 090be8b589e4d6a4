//! One page that needs no other file, and runs no script.

use super::{charts, flame_graph, summary};
use crate::analysis::Analysis;
use crate::findings::Finding;
use crate::units::{sanitize, share, time};
use maud::{DOCTYPE, Markup, PreEscaped, html};

const MOST_FINDINGS: usize = 50;
const MOST_CHARGES: usize = 10;
const LONGEST_TEXT: usize = 2000;

fn findings_section(findings: &[Finding]) -> Markup {
    let text = |text: &str| sanitize(text, LONGEST_TEXT);
    html! {
        h2 { "Findings" }
        @if findings.is_empty() { p { "None." } }
        ol #findings { @for finding in findings.iter().take(MOST_FINDINGS) { li {
            h3 { (text(&summary::headline(finding))) }
            dl {
                dt { "Evidence" } dd { (text(&finding.evidence)) }
                @if let Some(place) = finding.place_as_text() { dt { "Place" } dd { code { (text(&place)) } } }
                dt { "Remedy" } dd { (text(&finding.remedy)) }
            }
            @if let Some(policy) = &finding.tighter_policy { details { summary { "The tighter policy" } pre { (policy) } } }
        } } }
    }
}

fn charges_section(analysis: &Analysis) -> Markup {
    html! {
        h2 { "What the program's calls cost" }
        table #charges {
            tr { th { "time" } th { "of the run" } th { "calls" } th { "mostly from" } }
            @for charge in analysis.charges.overview().iter().take(MOST_CHARGES) { tr {
                @for cell in summary::charge_cells(analysis, charge) { td { (cell) } }
                td { @if let Some(place) = analysis.places.get(charge.place) { code { (sanitize(&place.function, 100)) } } }
            } }
        }
    }
}

fn calls_section(analysis: &Analysis) -> Markup {
    let kinds = analysis.shown_kinds();
    html! {
        h2 { "OCALLs" }
        table #calls {
            tr { @for column in summary::COLUMNS { th { (column) } } }
            @for kind in &kinds { tr { @for cell in summary::cells(kind) { td { (cell) } } } }
        }
        @for (rank, kind) in kinds.iter().filter(|kind| kind.durations.count > 0).enumerate() {
            details open[rank < 2] {
                summary { (kind.name) ": how long, and when" }
                div.pair { (charts::histogram(kind)) (charts::scatter(kind, analysis.run.duration)) }
            }
        }
    }
}

pub fn page(analysis: &Analysis, findings: &[Finding]) -> String {
    let (command, parts) = (&analysis.run.command, analysis.time.parts());
    let whole: f64 = parts.iter().map(|(_, part)| part).sum();
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                meta name="viewport" content="width=device-width";
                title { "Profile of " (sanitize(command, 60)) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                h1 { code { (sanitize(command, 300)) } }
                p { @for line in summary::facts(analysis) { (line) "." br; } }
                (findings_section(findings))
                (flame_graph::section(analysis))
                (charges_section(analysis))
                h2 { "Where the threads' time went" }
                table #time { @for (name, part) in parts.iter().filter(|(_, part)| *part > 0.0) { tr {
                    td { (name) } td { (time(*part)) } td { (share(*part, whole)) } td { meter value=(part / whole) {} }
                } } }
                h2 { "Threads" }
                p { span.program { "inside" } span.host { "the host's work" } span.waiting { "waiting" } " The first 60 are shown." }
                (charts::timelines(analysis))
                h2 { "Call graph" }
                p { "A dashed arc joins calls that often follow each other." }
                (charts::call_graph(analysis))
                (calls_section(analysis))
                h2 { "Working set" }
                @match analysis.largest_working_set() {
                    Some(largest) => (charts::working_set(analysis, largest)),
                    None => p { "Not measured. That takes " code { "--working-set" } ", and a run of over 100 ms." },
                }
            }
        }
    };
    page.into_string()
}

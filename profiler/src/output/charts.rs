//! The pictures of the page, in SVG.

use crate::analysis::Analysis;
use crate::analysis::calls::{Kind, SLICES};
use crate::units::{sanitize, size, time};
use maud::{Markup, html};
use std::cmp::Reverse;
use std::collections::BTreeMap;

const WIDE: f64 = 1000.0;
/// A small chart's, and the margin for its labels.
const SMALL: [f64; 2] = [490.0, 130.0];
const MARGIN: f64 = 56.0;
const ROW: f64 = 18.0;
const BINS_IN_A_DECADE: f64 = 8.0;
const MOST_EDGES: usize = 20;

fn round(value: f64) -> f64 {
    (value * 10.0).round() / 10.0
}

fn canvas(class: &str, [width, height]: [f64; 2], description: &str, contents: Markup) -> Markup {
    html! { svg class=(class) viewBox={ "0 0 " (width) " " (height) } role="img" aria-label=(description) { (contents) } }
}

fn bar(class: &str, [x, y, width, height]: [f64; 4], tip: Option<&str>) -> Markup {
    html! { rect class=(class) x=(round(x)) y=(round(y)) width=(round(width)) height=(round(height)) { @if let Some(tip) = tip { title { (tip) } } } }
}

fn label(anchor: &str, [x, y]: [f64; 2], text: &str) -> Markup {
    html! { text x=(round(x)) y=(round(y)) text-anchor=(anchor) { (text) } }
}

/// The powers of ten around all of a call's durations.
fn decades(kind: &Kind) -> [f64; 2] {
    let [least, most] = kind.durations.percentiles([0, 100]).map(|it| it.max(1.0).log10().floor());
    [least, most + 1.0]
}

fn time_axis(duration: u64, [left, right]: [f64; 2], y: f64) -> Markup {
    html! { @for (part, anchor) in [(0.0, "start"), (0.5, "middle"), (1.0, "end")] {
        (label(anchor, [left + part * (right - left), y], &time(part * duration as f64)))
    } }
}

pub fn histogram(kind: &Kind) -> Markup {
    let ([width, height], [first, last]) = (SMALL, decades(kind));
    let mut bins = BTreeMap::<u64, u64>::new();
    kind.durations.each().for_each(|(value, count)| {
        *bins.entry(((value.max(1) as f64).log10() * BINS_IN_A_DECADE) as u64).or_default() += count
    });
    let (tallest, floor) = (bins.values().max().copied().unwrap_or(1) as f64, height - ROW);
    let x_of = |power: f64| MARGIN + (width - 1.5 * MARGIN) * (power - first) / (last - first);
    let contents = html! {
        @for (bin, count) in &bins {
            @let [from, to] = [0.0, 1.0].map(|edge| (*bin as f64 + edge) / BINS_IN_A_DECADE);
            @let tall = ((floor - 6.0) * *count as f64 / tallest).max(1.0);
            (bar("host", [x_of(from), floor - tall, x_of(to) - x_of(from) - 0.5, tall], Some(&format!("{count} from {} to {}", time(10f64.powf(from)), time(10f64.powf(to))))))
        }
        @for power in first as i32..=last as i32 { (label("middle", [x_of(power.into()), height - 4.0], &time(10f64.powi(power)))) }
        (label("end", [MARGIN - 4.0, 14.0], &tallest.to_string()))
    };
    canvas("histogram", SMALL, &format!("How long {} takes", kind.name), contents)
}

pub fn scatter(kind: &Kind, duration: u64) -> Markup {
    let ([width, height], [first, last]) = (SMALL, decades(kind));
    let y_of = |power: f64| height - ROW - (height - 1.5 * ROW) * (power - first) / (last - first);
    let dot = |[start, length]: &[u64; 2]| {
        let x = MARGIN + (width - MARGIN - 2.0) * *start as f64 / duration as f64;
        format!("M{} {}h0", round(x), round(y_of((*length.max(&1) as f64).log10())))
    };
    let contents = html! {
        path class="dots" d=(String::from_iter(kind.points.iter().map(dot))) {}
        @for power in [first, last] { (label("end", [MARGIN - 4.0, y_of(power) + 4.0], &time(10f64.powf(power)))) }
        (time_axis(duration, [MARGIN, width], height - 4.0))
    };
    canvas("scatter", SMALL, &format!("The duration of {} over the run", kind.name), contents)
}

/// From the program's functions to their calls. A dashed arc joins calls that often follow each other.
pub fn call_graph(analysis: &Analysis) -> Markup {
    let calls = &analysis.calls;
    let mut sites = Vec::from_iter(0..calls.sites.len());
    sites.sort_by_key(|at| Reverse(calls.sites[*at].count));
    sites.truncate(MOST_EDGES);
    let (mut functions, mut kinds) = (Vec::new(), Vec::new());
    let row_of = |column: &mut Vec<usize>, value| {
        column.extend((!column.contains(&value)).then_some(value));
        14.0 + 1.4 * ROW * column.iter().position(|it| *it == value).unwrap_or(0) as f64
    };
    let rows = Vec::from_iter(
        sites
            .iter()
            .map(|at| &calls.sites[*at])
            .map(|it| (it, row_of(&mut functions, it.function), row_of(&mut kinds, it.shown))),
    );
    let mut arcs = BTreeMap::<_, u64>::new();
    for (both, pair) in
        calls.pairs.iter().filter(|(both, _)| both.iter().all(|it| sites.contains(it)))
    {
        *arcs.entry(both.map(|at| calls.sites[at].shown)).or_default() += pair.count;
    }
    arcs.retain(|[before, after], count| before != after && 3 * *count > calls.kinds[*after].count);
    let most = rows.first().map_or(1, |(site, ..)| site.count.max(1)) as f64;
    let contents = html! {
        @for (site, from, to) in &rows {
            path class="edge" d={ "M370 " (from) "C520 " (from) " 520 " (to) " 670 " (to) } stroke-width=(round(1.0 + 9.0 * (site.count as f64 / most).sqrt())) {
                title { (site.count) " calls, " (time(site.time as f64)) }
            }
        }
        @for ([before, after], count) in arcs {
            @let [from, to] = [before, after].map(|kind| row_of(&mut kinds, kind));
            path class="arc" d={ "M860 " (from) "C920 " (from) " 920 " (to) " 860 " (to) } { title { (calls.kinds[before].name) " before " (calls.kinds[after].name) ": " (count) } }
        }
        @for function in functions.clone() {
            @let name = if function == 0 { "(Ratel, or not known)" } else { &analysis.places.functions[function] };
            (label("end", [364.0, row_of(&mut functions, function) + 4.0], &sanitize(name, 50)))
        }
        @for kind in kinds.clone() {
            (label("start", [676.0, row_of(&mut kinds, kind) + 4.0], &format!("{} × {}", sanitize(&calls.kinds[kind].name, 18), calls.kinds[kind].count)))
        }
    };
    canvas(
        "call-graph",
        [WIDE, 4.0 + 1.4 * ROW * functions.len().max(kinds.len()) as f64],
        "Which function makes which call",
        contents,
    )
}

pub fn timelines(analysis: &Analysis) -> Markup {
    const LEFT: f64 = 190.0;
    let (duration, step) = (analysis.run.duration as f64, (WIDE - LEFT) / SLICES as f64);
    let shown = analysis
        .threads
        .iter()
        .filter_map(|(id, thread)| Some((thread, &analysis.calls.by_thread.get(id)?.slices)));
    let shown = Vec::from_iter(shown.filter(|(_, slices)| !slices.is_empty()));
    let x_of = |moment: u64| LEFT + (WIDE - LEFT) * moment as f64 / duration;
    let column = |at: usize, y: f64, tall: f64| {
        format!("M{} {}v{}", round(LEFT + (at as f64 + 0.5) * step), round(y), round(tall))
    };
    let contents = html! {
        @for (row, (thread, slices)) in shown.iter().enumerate() {
            @let (top, tall) = (row as f64 * ROW, |part: u64| (ROW - 3.0) * (part as f64 * SLICES as f64 / duration).min(1.0));
            (label("end", [LEFT - 6.0, top + 12.0], &sanitize(&thread.label(), 26)))
            (bar("program", [x_of(thread.start), top, (x_of(thread.end) - x_of(thread.start)).max(1.0), ROW - 3.0], None))
            @for (class, part, direction, y) in [("host", 0, -1.0, top + ROW - 3.0), ("waiting", 1, 1.0, top)] {
                @let busy = slices.iter().enumerate().filter(|(_, slice)| slice[part] > 0);
                path class=(class) stroke-width=(step) d=(String::from_iter(busy.map(|(at, slice)| column(at, y, direction * tall(slice[part]))))) {}
            }
        }
        (time_axis(analysis.run.duration, [LEFT, WIDE], shown.len() as f64 * ROW + 12.0))
    };
    canvas(
        "timelines",
        [WIDE, (shown.len() + 1) as f64 * ROW],
        "What each thread did when",
        contents,
    )
}

pub fn working_set(analysis: &Analysis, largest: u64) -> Markup {
    let epc = analysis.run.epc_bytes.filter(|epc| *epc / 4 < largest);
    let (top, floor) = (largest.max(epc.unwrap_or(1)) as f64, SMALL[1] - ROW);
    let y_of = |bytes: u64| round(floor - (floor - 10.0) * bytes as f64 / top);
    let point = |[at, bytes]: &[u64; 2]| {
        format!(
            "{},{} ",
            round(2.0 * MARGIN + (WIDE - 2.0 * MARGIN) * *at as f64 / analysis.run.duration as f64),
            y_of(*bytes)
        )
    };
    let peaks = analysis
        .working_set
        .chunks(analysis.working_set.len().div_ceil(WIDE as usize))
        .filter_map(|part| part.iter().max_by_key(|it| it[1]));
    let contents = html! {
        polyline class="line" points=(String::from_iter(peaks.map(point))) {}
        @if let Some(epc) = epc { path class="arc" d={ "M" (2.0 * MARGIN) " " (y_of(epc)) "H" (WIDE) } {} (label("end", [WIDE, y_of(epc) + 13.0], "EPC")) }
        @for bytes in [0.0, top] { (label("end", [2.0 * MARGIN - 6.0, y_of(bytes as u64) + 4.0], &size(bytes))) }
        (time_axis(analysis.run.duration, [2.0 * MARGIN, WIDE], SMALL[1] - 2.0))
    };
    canvas("working-set", [WIDE, SMALL[1]], "The pages touched in each interval", contents)
}

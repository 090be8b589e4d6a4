//! The flame graph. Its frames are nested boxes, so that style alone can zoom into one.

use crate::analysis::Analysis;
use crate::names::CODE_CHANGE;
use crate::units::{sanitize, share, time};
use maud::{Markup, html};
use std::collections::BTreeMap;

/// Of the whole. A narrower frame is left out.
const LEAST_SHARE: f64 = 0.001;
/// Browsers nest no more than about 500 elements.
const DEEPEST: usize = 400;

#[derive(Default)]
struct Flame {
    time: f64,
    class: &'static str,
    parts: BTreeMap<(String, usize), Flame>,
}

/// Its name, the index of its function or 0, and its class.
type Frame = (String, usize, &'static str);

impl Flame {
    fn add(&mut self, stack: impl IntoIterator<Item = Frame>, time: f64) {
        self.time += time;
        stack.into_iter().take(DEEPEST).fold(self, |outer, (name, function, class)| {
            let inner = outer.parts.entry((name, function)).or_default();
            (inner.time, inner.class) = (inner.time + time, class);
            inner
        });
    }

    /// `ids` counts the frames of the page.
    fn draw(&self, whole: f64, ids: &mut usize) -> Markup {
        html! { @for ((name, _), part) in self.parts.iter().filter(|it| it.1.time >= LEAST_SHARE * whole) {
            @let id = { *ids += 1; format!("frame-{ids}") };
            @let tip = format!("{}: {}, {}", sanitize(name, 300), time(part.time), share(part.time, whole));
            div style={ "--width:" (format!("{:.3}", 100.0 * part.time / self.time)) "%" } {
                input type="radio" name="zoom" id=(id);
                label for=(id) class=(part.class) title=(tip) { (sanitize(name, 300)) }
                (part.draw(whole, ids))
            }
        } }
    }
}

/// With `is_brief`, a stack shows only its functions of a perf map, or with none, its innermost.
fn flames(analysis: &Analysis, is_brief: bool) -> Flame {
    let (mut all, places, split) = (Flame::default(), &analysis.places, analysis.time);
    let heading = |name: &str, class| (name.to_owned(), 0, class);
    let function = |at: usize, class| {
        (places.functions[at].clone(), at, if places.is_mapped[at] { "mapped" } else { class })
    };
    let samples = analysis.samples.stacks.values().sum::<u64>() as f64;
    for (stack, count) in &analysis.samples.stacks {
        let shown = Vec::from_iter(stack.iter().filter(|at| !is_brief || places.is_mapped[**at]));
        let shown = if shown.is_empty() { Vec::from_iter(stack.last()) } else { shown };
        let frames = shown.into_iter().map(|at| function(*at, "program"));
        let time = split.program * *count as f64 / samples;
        all.add([heading("the program", "program")].into_iter().chain(frames), time);
    }
    let mut charged = 0.0;
    for charge in analysis.charges.grouped(|it| Some((it.function, &it.call, &it.target))) {
        // The time of a change is the translator's.
        if !charge.is(&[CODE_CHANGE]) {
            let caller = (charge.function != 0).then(|| function(charge.function, "host"));
            let call = heading(&charge.describe(), "host");
            all.add(
                [heading("calls and faults", "host")].into_iter().chain(caller).chain([call]),
                charge.time,
            );
            charged += charge.time;
        }
    }
    let inside = (split.runtime + split.unsampled + split.host - charged).max(0.0);
    let rest =
        if split.unsampled > 0.0 { "inside, not sampled" } else { "the runtime, outside calls" };
    for (name, time) in
        [("translating", split.translating), ("building enclaves", split.setup), (rest, inside)]
    {
        all.add([heading(name, "ratel")], time);
    }
    all
}

pub fn section(analysis: &Analysis) -> Markup {
    let (mut ids, has_map) = (0, !analysis.samples.mapped_functions().is_empty());
    let mut graph = |is_brief| {
        let all = flames(analysis, is_brief);
        html! { form.flame-graph aria-label="A flame graph" {
            button type="reset" { "all: " (time(all.time)) }
            (all.draw(all.time.max(1.0), &mut ids))
        } }
    };
    html! {
        h2 { "Flame graph" }
        p { "Callers are above, and waiting is left out. Click a frame to zoom in, and the top row to zoom out." }
        p { span.program { "native code" } @if has_map { span.mapped { "from a perf map" } } span.host { "calls and faults" } span.ratel { "Ratel" } }
        (graph(has_map))
        @if has_map { details { summary { "The same with the native frames" } (graph(false)) } }
    }
}

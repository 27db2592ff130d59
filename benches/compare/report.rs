//! Prints the figures as Markdown, and draws the chart.

use std::fs;
use std::path::Path;

use crate::race::Figures;

/// Two rates count as level within this ratio, which is about the noise between rounds.
pub const LEVEL: f64 = 0.95;

pub enum Target {
    AtLeast(f64),
    AtMost(f64),
    None,
}

#[derive(Default)]
pub struct Report {
    rows: Vec<String>,
}

impl Report {
    pub fn table(&self, title: &str, all: &[Figures]) {
        println!("\n| {title} | Requests/s | CPU µs each | p99 ms | Memory MB |\n|---|--:|--:|--:|--:|");
        for Figures { name, rate, cpu_micros, p99_ms, megabytes } in all {
            println!("| {name} | {} | {cpu_micros:.1} | {p99_ms:.1} | {megabytes:.0} |", thousands(*rate));
        }
    }

    pub fn ratio(&mut self, what: &str, ours: &Figures, theirs: &Figures, at_least: f64) {
        self.figure(what, ours.rate / theirs.rate, "x", Target::AtLeast(at_least));
    }

    pub fn figure(&mut self, what: &str, value: f64, unit: &str, target: Target) {
        let (target, is_met) = match target {
            Target::AtLeast(least) => (format!("≥ {least}{unit}"), Some(value >= least)),
            Target::AtMost(most) => (format!("≤ {most}{unit}"), Some(value <= most)),
            Target::None => (String::new(), None),
        };
        let verdict = is_met.map_or("", |is_met| if is_met { "met" } else { "**missed**" });
        let decimals = if value.abs() >= 100.0 || value.fract() == 0.0 {
            0
        } else if value.abs() >= 10.0 {
            1
        } else {
            2
        };
        self.rows.push(format!("| {what} | {value:.decimals$}{unit} | {target} | {verdict} |"));
        eprintln!("{}", self.rows[self.rows.len() - 1]);
    }

    pub fn finish(self) {
        println!("\n| Figure | Measured | Target | |\n|---|--:|--:|---|\n{}", self.rows.join("\n"));
    }

    /// Writes `target/tmp/benchmark.svg`.
    pub fn chart(&self, title: &str, all: &[Figures]) {
        let top = all.iter().map(|figures| figures.rate).fold(0.0, f64::max);
        let bar = |(index, Figures { name, rate, .. }): (usize, &Figures)| {
            let (y, width) = (44 + index * 30, rate / top * 420.0);
            let colour = if name == "Larder" { "#2e9e5b" } else { "#9aa1ab" };
            format!(
                "<text x=\"180\" y=\"{0}\" text-anchor=\"end\">{name}</text><rect x=\"190\" y=\"{y}\" width=\"{width:.0}\" height=\"20\" fill=\"{colour}\"/>\
                 <text x=\"{1:.0}\" y=\"{0}\">{2}</text>\n",
                y + 15,
                width + 198.0,
                thousands(*rate)
            )
        };
        let svg = format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"700\" height=\"{}\" font-family=\"sans-serif\" font-size=\"14\">\n\
             <rect width=\"100%\" height=\"100%\" fill=\"#fff\"/><text x=\"12\" y=\"26\" font-weight=\"bold\">{title}</text>\n{}</svg>\n",
            50 + all.len() * 30,
            all.iter().enumerate().map(bar).collect::<String>()
        );
        fs::write(Path::new(env!("CARGO_TARGET_TMPDIR")).join("benchmark.svg"), svg).unwrap();
    }
}

fn thousands(number: f64) -> String {
    let number = number.round() as u64;
    if number < 1000 { number.to_string() } else { format!("{},{:03}", number / 1000, number % 1000) }
}

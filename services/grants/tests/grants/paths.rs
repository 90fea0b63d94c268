use bulkhead_grants::{PathPattern, RequestPath, wildcard_matches};
use percent_encoding::percent_decode_str;
use proptest::prelude::*;

use crate::support::seeded;

fn allows(pattern: &str, path: &str) -> bool {
    let pattern: PathPattern = pattern.parse().unwrap();
    path.parse().is_ok_and(|path| pattern.matches(&path))
}

/// Where the most forgiving of servers would end up.
fn resolve(path: &str) -> Vec<String> {
    let decode = |path: String| percent_decode_str(&path).decode_utf8_lossy().into_owned();
    let path = (0..8).fold(path.to_owned(), |path, _| decode(path));
    let mut reached = Vec::new();
    for segment in path.split(['/', '\\']) {
        match segment.split(';').next().unwrap().trim() {
            "" | "." => {}
            ".." => drop(reached.pop()),
            name => reached.push(name.to_owned()),
        }
    }
    reached
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn no_allowed_path_climbs_out_of_its_prefix(
        rest in "((/|%2f|%252F|%5c|\\\\)(a|(\\.|%2e|%252E){1,2}(;x|%20)?)?){1,4}",
    ) {
        let path = format!("/repos/acme{rest}");
        if allows("/repos/acme/**", &path) {
            prop_assert!(resolve(&path).starts_with(&["repos".into(), "acme".into()]));
        }
    }

    #[test]
    fn percent_encoding_never_changes_a_verdict(
        pattern in "(/([ab]|\\*|\\*\\*|a\\*)){1,3}",
        path in "(/[ab]{1,2}){1,3}",
        encode: [bool; 9],
    ) {
        let spell = |(byte, encode): (u8, bool)| match encode {
            true => format!("%{byte:02x}"),
            false => char::from(byte).to_string(),
        };
        let rest: String = path.bytes().skip(1).zip(encode).map(spell).collect();
        prop_assert_eq!(allows(&pattern, &format!("/{rest}")), allows(&pattern, &path));
    }

    #[test]
    fn an_exact_pattern_matches_its_own_path_alone(raw in "(/(a|\\*|%2A|%2F|%25|@){0,4}){1,3}") {
        let path: RequestPath = raw.parse()?;
        let pattern = PathPattern::exact(&path).unwrap();
        prop_assert_eq!(path.as_str(), &raw);
        prop_assert!(pattern.matches(&path));
        prop_assert_eq!(&pattern.to_string().parse::<PathPattern>()?, &pattern);
        for other in [format!("{raw}b"), format!("{raw}/b"), raw.replace('*', "b")] {
            prop_assert_eq!(pattern.matches(&other.parse()?), other == raw);
        }
    }

    #[test]
    fn wildcards_agree_with_the_obvious_definition(pattern in "[ab*]{0,6}", text in "[ab]{0,6}") {
        fn fits(pattern: &[u8], text: &[u8]) -> bool {
            match pattern {
                [] => text.is_empty(),
                [b'*', rest @ ..] => (0..=text.len()).any(|skip| fits(rest, &text[skip..])),
                [byte, rest @ ..] => text.first() == Some(byte) && fits(rest, &text[1..]),
            }
        }
        let expected = fits(pattern.as_bytes(), text.as_bytes());
        prop_assert_eq!(wildcard_matches(&pattern, &text), expected);
    }
}

#[test]
fn a_prefix_covers_whole_segments() {
    assert!(allows("/repos/acme/**", "/repos/acme") && allows("/repos/acme/**", "/repos/acme/a/b"));
    assert!(!allows("/repos/acme/**", "/repos/acme-evil/a"));
    assert!(!allows("/repos/*", "/repos/a/b") && !allows("/repos/*", "/repos/a%2Fb"));
}

#[test]
fn a_star_cannot_be_skipped_with_a_double_slash() {
    assert!(allows("/orgs/*/public/**", "/orgs/acme/public/a"));
    assert!(!allows("/orgs/*/public/**", "/orgs//public/private"));
    assert!(allows("/simple/*", "/simple/") && allows("/a//b", "/a//b"));
}

#[test]
fn npm_scopes_match_however_their_slash_is_written() {
    for path in ["/@acme%2Fleft-pad", "/@acme%2fleft-pad", "/@acme/left-pad"] {
        assert!(allows("/@acme/*", path) && allows("/@acme%2Fleft-pad", path));
    }
    assert!(!allows("/@acme/**", "/@acme%2F..%2Fother"));
}

#[test]
fn doubtful_paths_are_refused() {
    let long = "/a".repeat(5000);
    let malformed = ["", "a", "/a b", "/a?b", "/a#b", "/é", &long];
    let hidden = ["/a%00", "/a%0d%0a", "/..%3f", "/%25252525252e"];
    for path in [&malformed[..], &hidden].concat() {
        assert!(path.parse::<RequestPath>().is_err(), "{path}");
    }
}

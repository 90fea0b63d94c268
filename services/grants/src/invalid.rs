//! The error for input that cannot be used, and the glue shared by types that parse from text.

/// Input that cannot be used. The message gives the cause and the remedy, and is safe to print.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(String);

impl Invalid {
    /// Longer messages are cut, as they quote input of any size.
    const MAX_CHARS: usize = 600;

    pub fn new(message: impl AsRef<str>) -> Self {
        Self(crate::text::excerpt(message.as_ref(), Self::MAX_CHARS))
    }
}

/// Builds an [`Invalid`] as `format!` builds a string.
macro_rules! invalid {
    ($($arguments:tt)*) => { $crate::Invalid::new(format!($($arguments)*)) };
}

/// Stores types as their `Display` text and reads them with `FromStr`, so that a document can
/// hold nothing that the parser would refuse.
macro_rules! serde_as_text {
    ($($type:ty),*) => {$(
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let text = <String as serde::Deserialize>::deserialize(deserializer)?;
                text.parse().map_err(serde::de::Error::custom)
            }
        }
    )*};
}

/// Defines an enum whose variants are a closed list of words.
macro_rules! word_enum {
    ($(#[$doc:meta])* $name:ident, $what:literal { $($(#[$note:meta])* $variant:ident = $word:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum $name {
            $($(#[$note])* $variant,)*
        }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $word,)*
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.as_str())
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::Invalid;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                let mut all = Self::ALL.iter().copied();
                all.find(|word| word.as_str().eq_ignore_ascii_case(text)).ok_or_else(|| {
                    invalid!("{text:?} is not {}; use one of: {}", $what, [$($word),*].join(", "))
                })
            }
        }

        serde_as_text!($name);
    };
}

//! What a statement's answer looks like as JSON, as far as its tree proves it. It does no I/O.

mod expressions;
mod rows;

use tokio_postgres::types::{Kind, Type};

pub use self::rows::columns;
use crate::postgres::base_type;

#[derive(Clone, Debug, PartialEq)]
pub struct Outline {
    pub form: Form,
    pub is_nullable: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Form {
    /// Any JSON, null included.
    Unknown,
    /// No value at all, as in the items of `[]`.
    Nothing,
    /// Of a type that is neither an array nor a row.
    Scalar(Type),
    Object(Vec<(String, Outline)>),
    /// An object with any names.
    Map(Box<Outline>),
    Array(Box<Outline>),
}

impl Outline {
    const UNKNOWN: Self = Self::new(Form::Unknown, true);

    const fn new(form: Form, is_nullable: bool) -> Self {
        Self { form, is_nullable }
    }

    /// All that the type alone says.
    pub fn of(kind: &Type) -> Self {
        let kind = base_type(kind);
        let form = match kind.kind() {
            Kind::Array(element) => Form::Array(Self::of(element).into()),
            Kind::Composite(fields) => {
                Form::Object(fields.iter().map(|it| (it.name().to_owned(), Self::of(it.type_()))).collect())
            }
            Kind::Pseudo => Form::Unknown,
            _ if is_json(kind) => Form::Unknown,
            _ => Form::Scalar(kind.clone()),
        };
        Self::new(form, true)
    }

    fn array_of(self) -> Self {
        Self::new(Form::Array(self.into()), false)
    }

    fn or_null_if(self, may_be_null: bool) -> Self {
        Self::new(self.form, self.is_nullable || may_be_null)
    }

    /// For a value that is one or the other.
    fn or(self, other: Self) -> Self {
        let form = match (self.form, other.form) {
            (Form::Nothing, form) | (form, Form::Nothing) => form,
            (Form::Array(a), Form::Array(b)) => Form::Array(a.or(*b).into()),
            (Form::Map(a), Form::Map(b)) => Form::Map(a.or(*b).into()),
            (Form::Object(a), Form::Object(b)) if a.iter().map(|it| &it.0).eq(b.iter().map(|it| &it.0)) => {
                Form::Object(a.into_iter().zip(b).map(|((name, a), (_, b))| (name, a.or(b))).collect())
            }
            (a, b) if a == b => a,
            _ => Form::Unknown,
        };
        Self::new(form, self.is_nullable || other.is_nullable)
    }

    /// Once it has been given this type, which decides the names of a row's fields and the type of a scalar.
    fn cast(self, kind: &Type) -> Self {
        let form = match (self.form, base_type(kind).kind()) {
            (Form::Nothing, _) => Form::Nothing,
            (form, Kind::Pseudo) => form,
            (form, _) if is_json(kind) || *kind == Type::UNKNOWN => form,
            (Form::Array(item), Kind::Array(element)) if !matches!(item.form, Form::Array(_)) => {
                Form::Array(item.cast(element).into())
            }
            (Form::Object(known), Kind::Composite(fields)) if known.len() == fields.len() => Form::Object(
                fields
                    .iter()
                    .zip(known)
                    .map(|(it, (_, known))| (it.name().into(), known.cast(it.type_())))
                    .collect(),
            ),
            // An array of arrays has the type of its items.
            (nested @ Form::Array(_), Kind::Array(_)) => nested,
            _ => Self::of(kind).form,
        };
        Self::new(form, self.is_nullable)
    }
}

fn is_json(kind: &Type) -> bool {
    [Type::JSON, Type::JSONB].contains(base_type(kind))
}

//! A repository on the hub.

#[derive(Clone, Copy)]
pub enum Repository<'a> {
    Model(&'a str),
    Dataset(&'a str),
}

impl<'a> Repository<'a> {
    pub fn id(self) -> &'a str {
        let (Self::Model(id) | Self::Dataset(id)) = self;
        id
    }

    /// Its kind and its id, as the API's addresses and the cache's folders have them.
    pub fn full_name(self) -> String {
        match self {
            Self::Model(id) => format!("models/{id}"),
            Self::Dataset(id) => format!("datasets/{id}"),
        }
    }

    /// The address of its page, from the hub's root.
    pub fn page(self) -> String {
        match self {
            Self::Model(id) => id.into(),
            Self::Dataset(_) => self.full_name(),
        }
    }
}
